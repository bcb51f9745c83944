# Prometheus alert rules for weirgate. Name this file under `rule_files` in prometheus.yml.
# After a change, run: promtool test rules alerts.test.yml

groups:
  - name: weirgate
    rules:
      # While a server is down, nginx and Envoy pass requests unchecked. A target counts as weirgate
      # if its job says so, or if it has had weirgate's series within a day.
      - alert: WeirgateDown
        expr: |
          up{job=~".*weirgate.*"} == 0
          or (up == 0 and on (job, instance) last_over_time(weirgate_last_reload_successful[1d]))
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} does not answer'
          description: It is down, stalled or at --max-connections. A proxy may be passing requests unchecked.

      # Service discovery drops a pod that is gone, so that it has no `up` at all.
      - alert: WeirgateGone
        expr: group by (job) (last_over_time(weirgate_last_reload_successful[1h])) unless on (job) up
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: 'Job {{ $labels.job }} has no server left'
          description: A proxy may be passing requests unchecked.

      # This is Envoy's own counter, so it also shows a weirgate that is up but cannot be reached.
      # Envoy creates it at the first failure, which `increase` alone would miss.
      - alert: WeirgateUnchecked
        expr: |
          group by (job, instance) (
            increase(envoy_cluster_ratelimit_failure_mode_allowed[5m]) > 0
            or (envoy_cluster_ratelimit_failure_mode_allowed > 0
              unless envoy_cluster_ratelimit_failure_mode_allowed offset 5m)
          )
        labels:
          severity: critical
        annotations:
          summary: 'Envoy {{ $labels.instance }} has passed requests unchecked'
          description: weirgate is down, late or out of its reach, or refuses its calls.

      - alert: WeirgateOverloaded
        expr: |
          sum by (job, instance) (increase(weirgate_refused_total{cause="overloaded"}[5m])) > 0
          or sum by (job, instance) (increase(weirgate_redis_overload_answers_total[5m])) > 0
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} is overloaded'
          description: It is at --max-connections, or its queue to Redis is full. Add servers or shards.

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
          description: GET /v1/denied on weirgate serve lists who is denied most.

      - alert: WeirgateTableFull
        expr: |
          increase(weirgate_evictions_total[5m]) + increase(weirgate_table_full_total[5m]) > 0
        labels:
          severity: critical
        annotations:
          summary: 'The table of rule {{ $labels.rule }} is full on {{ $labels.instance }}'
          description: Keys in debt are being forgotten, or new clients denied. Raise the rule's max_keys.

      # The ratio is to the most that the rule's fullest table can grow to, and is zero for a rule with one key.
      - alert: WeirgateTableFilling
        expr: weirgate_table_fill_ratio > 0.8
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'The table of rule {{ $labels.rule }} is {{ $value | humanizePercentage }} full on {{ $labels.instance }}'
          description: Raise the rule's max_keys before the table is full.

      - alert: WeirgateLogBudgetSpent
        expr: increase(weirgate_log_merges_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: 'The sliding log of rule {{ $labels.rule }} is out of memory on {{ $labels.instance }}'
          description: Entries are being merged, so some clients are denied early. Raise the rule's log_budget_mib.

      - alert: WeirgateLockoutsDropped
        expr: increase(weirgate_lockouts_dropped_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: 'Rule {{ $labels.rule }} has no room for new lockouts on {{ $labels.instance }}'
          description: Its limit still holds. Raise the rule's max_keys.

      - alert: WeirgatePermitsUnrecorded
        expr: increase(weirgate_permits_unrecorded_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: 'Permits of rule {{ $labels.rule }} can be settled twice on {{ $labels.instance }}'
          description: Callers leave too many unsettled, or Redis is down or refuses the record.

      - alert: WeirgateStateLost
        expr: weirgate_lost_files > 0
        labels:
          severity: critical
        annotations:
          summary: 'The state directory of {{ $labels.instance }} has been removed or replaced'
          description: New processes count apart from it, and a restart forgets its usage. Restore a backup, and reload.

      - alert: WeirgateChecksRefused
        expr: rate(weirgate_refused_total{cause=~"untrusted_peer|no_address"}[2m]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} cannot decide checks: {{ $labels.cause }}'
          description: A proxy is not in trusted_proxies, or sends no client address. The log names the peer.

      - alert: WeirgateRulesSkipped
        expr: rate(weirgate_incomplete_checks_total[2m]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} gets checks with no {{ $labels.missing }}'
          description: The rules that need it are skipped. The log names the proxy.

      - alert: WeirgateLogStalled
        expr: increase(weirgate_log_lines_dropped_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} is dropping log lines'
          description: Whatever reads its stderr has stalled. Checks go on.

      - alert: WeirgateReloadFailed
        expr: weirgate_last_reload_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} runs an older policy than its file'
          description: The file has a mistake, and a restart would fail. Run weirgate validate on it.

      # These have series only where weirgate counts in Redis.
      - alert: WeirgateRedisDown
        expr: weirgate_redis_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} cannot use Redis'
          description: The outage setting answers in place of the fleet's limits. The log names the cause.

      - alert: WeirgateUpdatesLost
        expr: increase(weirgate_redis_failed_updates_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: 'Redis has not confirmed settlements or resets from {{ $labels.instance }}'
          description: Usage may be uncharged, or places held until they expire. The log names the cause.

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
