# Run with: promtool test rules alerts.test.yml

rule_files:
  - alerts.yml

evaluation_interval: 1m

tests:
  - name: a server that is down fires under any job's name; another program and one bad scrape do not
    interval: 1m
    input_series:
      - { series: 'up{job="gate", instance="a"}', values: 1+0x4 0+0x20 }
      - { series: 'weirgate_last_reload_successful{job="gate", instance="a"}', values: 1+0x4 stale }
      - { series: 'up{job="gate", instance="blinks"}', values: 1+0x19 0 1+0x4 }
      - { series: 'weirgate_last_reload_successful{job="gate", instance="blinks"}', values: 1+0x25 }
      - { series: 'up{job="weirgate", instance="never"}', values: 0+0x25 }
      - { series: 'up{job="node", instance="a"}', values: 0+0x25 }
    alert_rule_test:
      - eval_time: 20m
        alertname: WeirgateDown
        exp_alerts:
          - exp_labels: { job: gate, instance: a, severity: critical }
            exp_annotations:
              summary: a does not answer
              description: It is down, stalled or at --max-connections. A proxy may be passing requests unchecked.
          - exp_labels: { job: weirgate, instance: never, severity: critical }
            exp_annotations:
              summary: never does not answer
              description: It is down, stalled or at --max-connections. A proxy may be passing requests unchecked.
      - { eval_time: 20m, alertname: WeirgateGone, exp_alerts: [] }

  - name: a job that loses all its pods fires; one whose pods are replaced does not
    interval: 1m
    input_series:
      - { series: 'up{job="gone", instance="a"}', values: 1+0x4 stale }
      - { series: 'weirgate_last_reload_successful{job="gone", instance="a"}', values: 1+0x4 stale }
      - { series: 'up{job="rolls", instance="old"}', values: 1+0x4 stale }
      - { series: 'weirgate_last_reload_successful{job="rolls", instance="old"}', values: 1+0x4 stale }
      - { series: 'up{job="rolls", instance="new"}', values: _x4 1+0x10 }
    alert_rule_test:
      - eval_time: 8m
        alertname: WeirgateGone
        exp_alerts:
          - exp_labels: { job: gone, severity: critical }
            exp_annotations:
              summary: Job gone has no server left
              description: A proxy may be passing requests unchecked.

  - name: one request that Envoy passes unchecked fires, even its first, and then settles
    interval: 1m
    input_series:
      - { series: 'envoy_cluster_ratelimit_failure_mode_allowed{instance="first"}', values: _x10 1+0x10 }
      - { series: 'envoy_cluster_ratelimit_failure_mode_allowed{instance="again"}', values: 7+0x9 8+0x10 }
      - { series: 'envoy_cluster_ratelimit_failure_mode_allowed{instance="long-ago"}', values: 7+0x20 }
    alert_rule_test:
      - eval_time: 11m
        alertname: WeirgateUnchecked
        exp_alerts:
          - exp_labels: { instance: first, severity: critical }
            exp_annotations:
              summary: Envoy first has passed requests unchecked
              description: weirgate is down, late or out of its reach, or refuses its calls.
          - exp_labels: { instance: again, severity: critical }
            exp_annotations:
              summary: Envoy again has passed requests unchecked
              description: weirgate is down, late or out of its reach, or refuses its calls.
      - { eval_time: 17m, alertname: WeirgateUnchecked, exp_alerts: [] }

  - name: full connections or a full queue to Redis fire at once, and then settle
    interval: 1m
    input_series:
      - { series: 'weirgate_refused_total{instance="a", cause="overloaded"}', values: 0+0x4 3+0x20 }
      - { series: 'weirgate_redis_overload_answers_total{instance="b"}', values: 0+0x4 9+0x20 }
      - { series: 'weirgate_refused_total{instance="c", cause="malformed"}', values: 0+9x25 }
    alert_rule_test:
      - eval_time: 5m
        alertname: WeirgateOverloaded
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: a is overloaded
              description: It is at --max-connections, or its queue to Redis is full. Add servers or shards.
          - exp_labels: { instance: b, severity: critical }
            exp_annotations:
              summary: b is overloaded
              description: It is at --max-connections, or its queue to Redis is full. Add servers or shards.
      - { eval_time: 15m, alertname: WeirgateOverloaded, exp_alerts: [] }

  - name: skipped rules, merged entries, lost lockouts, lines and updates fire only while they rise
    interval: 1m
    input_series:
      - { series: 'weirgate_incomplete_checks_total{instance="a", missing="path"}', values: 0+9x10 90+0x10 }
      - { series: 'weirgate_log_merges_total{instance="a", rule="r"}', values: 0+9x10 90+0x10 }
      - { series: 'weirgate_lockouts_dropped_total{instance="a", rule="r"}', values: 0+9x10 90+0x10 }
      - { series: 'weirgate_permits_unrecorded_total{instance="a", rule="r"}', values: 0+9x10 90+0x10 }
      - { series: 'weirgate_log_lines_dropped_total{instance="a"}', values: 0+9x10 90+0x10 }
      - { series: 'weirgate_redis_failed_updates_total{instance="a"}', values: 0+9x10 90+0x10 }
    alert_rule_test:
      - eval_time: 10m
        alertname: WeirgateRulesSkipped
        exp_alerts:
          - exp_labels: { instance: a, missing: path, severity: critical }
            exp_annotations:
              summary: a gets checks with no path
              description: The rules that need it are skipped. The log names the proxy.
      - eval_time: 10m
        alertname: WeirgateLogBudgetSpent
        exp_alerts:
          - exp_labels: { instance: a, rule: r, severity: warning }
            exp_annotations:
              summary: The sliding log of rule r is out of memory on a
              description: Entries are being merged, so some clients are denied early. Raise the rule's log_budget_mib.
      - eval_time: 10m
        alertname: WeirgateLockoutsDropped
        exp_alerts:
          - exp_labels: { instance: a, rule: r, severity: warning }
            exp_annotations:
              summary: Rule r has no room for new lockouts on a
              description: Its limit still holds. Raise the rule's max_keys.
      - eval_time: 10m
        alertname: WeirgatePermitsUnrecorded
        exp_alerts:
          - exp_labels: { instance: a, rule: r, severity: warning }
            exp_annotations:
              summary: Permits of rule r can be settled twice on a
              description: Callers leave too many unsettled, or Redis is down or refuses the record.
      - eval_time: 10m
        alertname: WeirgateLogStalled
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: a is dropping log lines
              description: Whatever reads its stderr has stalled. Checks go on.
      - eval_time: 10m
        alertname: WeirgateUpdatesLost
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: Redis has not confirmed settlements or resets from a
              description: Usage may be uncharged, or places held until they expire. The log names the cause.
      - { eval_time: 20m, alertname: WeirgateUpdatesLost, exp_alerts: [] }
      - { eval_time: 20m, alertname: WeirgateRulesSkipped, exp_alerts: [] }
      - { eval_time: 20m, alertname: WeirgateLogBudgetSpent, exp_alerts: [] }
      - { eval_time: 20m, alertname: WeirgateLockoutsDropped, exp_alerts: [] }
      - { eval_time: 20m, alertname: WeirgatePermitsUnrecorded, exp_alerts: [] }
      - { eval_time: 20m, alertname: WeirgateLogStalled, exp_alerts: [] }

  - name: denials that jump fire, then settle; steady, rare and shadow denials never do
    interval: 1m
    input_series:
      - series: weirgate_requests_total{job="gate", instance="a", rule="login", outcome="denied"}
        values: 0+120x100 13200+1200x30 49320+120x20
      - series: weirgate_requests_total{job="gate", instance="a", rule="steady", outcome="denied"}
        values: 0+6000x150
      - series: weirgate_requests_total{job="gate", instance="a", rule="rare", outcome="denied"}
        values: 0+0x100 30+30x50
      - series: weirgate_requests_total{job="gate", instance="a", rule="trial", outcome="shadow_denied"}
        values: 0+0x100 6000+6000x50
      - series: weirgate_requests_total{job="gate", instance="a", rule="rare", outcome="allowed"}
        values: 0+0x100 6000+6000x50
    alert_rule_test:
      - { eval_time: 100m, alertname: WeirgateDenialSpike, exp_alerts: [] }
      - eval_time: 110m
        alertname: WeirgateDenialSpike
        exp_alerts:
          - exp_labels: { job: gate, rule: login, severity: warning }
            exp_annotations:
              summary: Rule login denies 20 requests a second
              description: GET /v1/denied on weirgate serve lists who is denied most.
      - { eval_time: 145m, alertname: WeirgateDenialSpike, exp_alerts: [] }

  - name: a rule with no history fires, adding up its servers and its degraded answers
    interval: 1m
    input_series:
      - series: weirgate_requests_total{job="gate", instance="a", rule="new", outcome="denied"}
        values: 0+45x10
      - series: weirgate_requests_total{job="gate", instance="b", rule="new", outcome="degraded"}
        values: 0+55x10
    alert_rule_test:
      - eval_time: 10m
        alertname: WeirgateDenialSpike
        exp_alerts:
          - exp_labels: { job: gate, rule: new, severity: warning }
            exp_annotations:
              summary: Rule new denies 2 requests a second
              description: GET /v1/denied on weirgate serve lists who is denied most.

  - name: a table that evicts or refuses is full, for as long as it does
    interval: 1m
    input_series:
      - { series: 'weirgate_evictions_total{instance="a", rule="evicts"}', values: 7+0x10 9+0x20 }
      - { series: 'weirgate_table_full_total{instance="a", rule="evicts"}', values: 0+0x31 }
      - { series: 'weirgate_evictions_total{instance="a", rule="refuses"}', values: 0+0x31 }
      - { series: 'weirgate_table_full_total{instance="a", rule="refuses"}', values: 0+0x20 1+1x10 }
    alert_rule_test:
      - { eval_time: 10m, alertname: WeirgateTableFull, exp_alerts: [] }
      - eval_time: 12m
        alertname: WeirgateTableFull
        exp_alerts:
          - exp_labels: { instance: a, rule: evicts, severity: critical }
            exp_annotations:
              summary: The table of rule evicts is full on a
              description: Keys in debt are being forgotten, or new clients denied. Raise the rule's max_keys.
      - eval_time: 25m
        alertname: WeirgateTableFull
        exp_alerts:
          - exp_labels: { instance: a, rule: refuses, severity: critical }
            exp_annotations:
              summary: The table of rule refuses is full on a
              description: Keys in debt are being forgotten, or new clients denied. Raise the rule's max_keys.

  - name: a table that stays nearly full warns first
    interval: 1m
    input_series:
      - { series: 'weirgate_table_fill_ratio{instance="a", rule="busy"}', values: 0.9+0x20 }
      - { series: 'weirgate_table_fill_ratio{instance="a", rule="roomy"}', values: 0.7+0x20 }
    alert_rule_test:
      - { eval_time: 5m, alertname: WeirgateTableFilling, exp_alerts: [] }
      - eval_time: 15m
        alertname: WeirgateTableFilling
        exp_alerts:
          - exp_labels: { instance: a, rule: busy, severity: warning }
            exp_annotations:
              summary: The table of rule busy is 90% full on a
              description: Raise the rule's max_keys before the table is full.

  - name: a wrong set-up fires; one stray request and malformed bodies do not
    interval: 1m
    input_series:
      - { series: 'weirgate_refused_total{instance="a", cause="untrusted_peer"}', values: 0+10x20 }
      - { series: 'weirgate_refused_total{instance="a", cause="no_address"}', values: 0+0x5 1+0x14 }
      - { series: 'weirgate_refused_total{instance="a", cause="malformed"}', values: 0+10x20 }
    alert_rule_test:
      - eval_time: 10m
        alertname: WeirgateChecksRefused
        exp_alerts:
          - exp_labels: { instance: a, cause: untrusted_peer, severity: critical }
            exp_annotations:
              summary: 'a cannot decide checks: untrusted_peer'
              description: A proxy is not in trusted_proxies, or sends no client address. The log names the peer.

  - name: a failed reload fires until one succeeds
    interval: 1m
    input_series:
      - { series: 'weirgate_last_reload_successful{instance="a"}', values: 1+0x9 0+0x9 1+0x9 }
    alert_rule_test:
      - { eval_time: 9m, alertname: WeirgateReloadFailed, exp_alerts: [] }
      - eval_time: 17m
        alertname: WeirgateReloadFailed
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: a runs an older policy than its file
              description: The file has a mistake, and a restart would fail. Run weirgate validate on it.
      - { eval_time: 21m, alertname: WeirgateReloadFailed, exp_alerts: [] }

  - name: a removed state directory fires until it is restored
    interval: 1m
    input_series:
      - { series: 'weirgate_lost_files{instance="a"}', values: 0+0x4 2+0x4 0+0x4 }
    alert_rule_test:
      - { eval_time: 4m, alertname: WeirgateStateLost, exp_alerts: [] }
      - eval_time: 5m
        alertname: WeirgateStateLost
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: The state directory of a has been removed or replaced
              description: New processes count apart from it, and a restart forgets its usage. Restore a backup, and reload.
      - { eval_time: 10m, alertname: WeirgateStateLost, exp_alerts: [] }

  - name: a Redis that stays down fires until it is back; one bad scrape does not
    interval: 1m
    input_series:
      - { series: 'weirgate_redis_up{instance="a"}', values: 1+0x4 0+0x4 1+0x4 }
      - { series: 'weirgate_redis_up{instance="b"}', values: 1+0x6 0 1+0x6 }
    alert_rule_test:
      - { eval_time: 4m, alertname: WeirgateRedisDown, exp_alerts: [] }
      - eval_time: 7m
        alertname: WeirgateRedisDown
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: a cannot use Redis
              description: The outage setting answers in place of the fleet's limits. The log names the cause.
      - { eval_time: 10m, alertname: WeirgateRedisDown, exp_alerts: [] }

  - name: lasting outage answers fire; a failover, a rare late reply and an idle server do not
    interval: 1m
    input_series:
      - { series: 'weirgate_outage_answers_total{instance="flaps"}', values: 0+100x15 1500+0x10 }
      - { series: 'weirgate_redis_checks_total{instance="flaps"}', values: 0+900x26 }
      - { series: 'weirgate_outage_answers_total{instance="failover"}', values: 0+0x7 500+0x18 }
      - { series: 'weirgate_redis_checks_total{instance="failover"}', values: 0+900x26 }
      - { series: 'weirgate_outage_answers_total{instance="rare"}', values: 0+1x26 }
      - { series: 'weirgate_redis_checks_total{instance="rare"}', values: 0+900x26 }
      - { series: 'weirgate_outage_answers_total{instance="idle"}', values: 0+0x26 }
      - { series: 'weirgate_redis_checks_total{instance="idle"}', values: 0+0x26 }
    alert_rule_test:
      - { eval_time: 4m, alertname: WeirgateOutageAnswers, exp_alerts: [] }
      - eval_time: 9m
        alertname: WeirgateOutageAnswers
        exp_alerts:
          - exp_labels: { instance: flaps, severity: warning }
            exp_annotations:
              summary: flaps answers 10% of its Redis checks by the outage setting
              description: Redis is down, overloaded or too far away for the deadline. The log names the cause.
      - { eval_time: 20m, alertname: WeirgateOutageAnswers, exp_alerts: [] }
