# Prometheus alert rules for weirgate. Name this file under `rule_files` in prometheus.yml.
# After a change, run: promtool test rules alerts.test.yml

groups:
  - name: weirgate
    rules:
      # More than one denial a second, and more than three times what the rule denied in the hour
      # before. `unless` lets it fire for a rule that has no history yet.
      - alert: WeirgateDenialSpike
        expr: |
          sum by (job, rule) (rate(weirgate_requests_total{outcome=~"denied|degraded"}[5m])) > 1
          unless
          sum by (job, rule) (rate(weirgate_requests_total{outcome=~"denied|degraded"}[5m]))
            <= 3 * sum by (job, rule) (rate(weirgate_requests_total{outcome=~"denied|degraded"}[1h] offset 30m))
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: 'Rule {{ $labels.rule }} denies {{ $value | printf "%.0f" }} requests a second'
          description: GET /v1/denied on weirgate serve, from a trusted peer, lists who is denied most.

      - alert: WeirgateTableFull
        expr: |
          increase(weirgate_evictions_total[5m]) + increase(weirgate_table_full_total[5m]) > 0
        labels:
          severity: critical
        annotations:
          summary: 'The table of rule {{ $labels.rule }} is full on {{ $labels.instance }}'
          description: Keys in debt are being forgotten, or new clients denied. Raise the rule's max_keys.

      - alert: WeirgateTableFilling
        expr: weirgate_keys_in_debt / weirgate_max_keys > 0.8
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'The table of rule {{ $labels.rule }} is {{ $value | humanizePercentage }} full on {{ $labels.instance }}'
          description: Raise the rule's max_keys before the table is full.

      - alert: WeirgateChecksRefused
        expr: rate(weirgate_refused_total{cause=~"untrusted_peer|no_address"}[2m]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} cannot decide checks: {{ $labels.cause }}'
          description: A proxy is not in trusted_proxies, or sends no client address. The log names the peer.

      - alert: WeirgateReloadFailed
        expr: weirgate_last_reload_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} runs an older policy than its file'
          description: The file has a mistake, and a restart would fail. Run weirgate validate on it.

      # These two have series only where weirgate counts in Redis.
      - alert: WeirgateRedisDown
        expr: weirgate_redis_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} cannot use Redis'
          description: The outage setting answers in place of the fleet's limits. The log names the cause.

      # A Redis that is often late, or a link that flaps, can be up at every scrape.
      - alert: WeirgateOutageAnswers
        expr: |
          rate(weirgate_outage_answers_total[2m])
            / (rate(weirgate_outage_answers_total[2m]) + rate(weirgate_redis_checks_total[2m])) > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} answers {{ $value | humanizePercentage }} of its Redis checks by the outage setting'
          description: Redis is down, overloaded or too far away for the deadline. The log names the cause.
