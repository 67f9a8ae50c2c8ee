# promtool test rules alerts.test.yml
# Where one replica has the fault, it is a, and b stays quiet.
rule_files:
  - alerts.yml

tests:
  - name: a short restart is no outage
    interval: 1m
    input_series:
      - series: 'up{job="actorlm", instance="a"}'
        values: 1 0x10
      - series: 'up{job="actorlm", instance="b"}'
        values: 1 0 0 1x10
    alert_rule_test:
      - {eval_time: 3m, alertname: ActorlmDown, exp_alerts: []}
      - eval_time: 7m
        alertname: ActorlmDown
        exp_alerts:
          - exp_labels: {job: actorlm, instance: a, severity: critical}
            exp_annotations:
              summary: a cannot be scraped. It is down or still loading, or the admin key is wrong.

  - name: the last replica leaves discovery
    interval: 1m
    input_series:
      - series: 'up{job="actorlm", instance="a"}'
        values: 1 1 stale
    alert_rule_test:
      - {eval_time: 5m, alertname: ActorlmAbsent, exp_alerts: []}
      - eval_time: 8m
        alertname: ActorlmAbsent
        exp_alerts:
          - exp_labels: {job: actorlm, severity: critical}
            exp_annotations:
              summary: Prometheus knows of no replica.

  - name: a failed device is reported at once
    interval: 1m
    input_series:
      - series: 'actorlm_healthy{job="actorlm", instance="a"}'
        values: 1 0
      - series: 'actorlm_healthy{job="actorlm", instance="b"}'
        values: 1 1
    alert_rule_test:
      - {eval_time: 0m, alertname: ActorlmDeviceFailed, exp_alerts: []}
      - eval_time: 1m
        alertname: ActorlmDeviceFailed
        exp_alerts:
          - exp_labels: {job: actorlm, instance: a, severity: critical}
            exp_annotations:
              summary: The device of a has failed. Restart the server.

  - name: the state folder stays unwritable
    interval: 1m
    input_series:
      - series: 'actorlm_state_folder_failing{job="actorlm", instance="a"}'
        values: 0 1x5
      - series: 'actorlm_state_folder_failing{job="actorlm", instance="b"}'
        values: 0 1 0x5
    alert_rule_test:
      - {eval_time: 1m, alertname: ActorlmStateFolderFailing, exp_alerts: []}
      - eval_time: 2m
        alertname: ActorlmStateFolderFailing
        exp_alerts:
          - exp_labels: {job: actorlm, instance: a, severity: critical}
            exp_annotations:
              summary: a cannot write its state folder. Check the disk.

  - name: a bad tenants file, until it is mended
    interval: 1m
    input_series:
      - series: 'actorlm_tenants_file_failing{job="actorlm", instance="a"}'
        values: 0 1 1 1 0
      - series: 'actorlm_tenants_file_failing{job="actorlm", instance="b"}'
        values: 0x4
    alert_rule_test:
      - {eval_time: 4m, alertname: ActorlmTenantsFileFailing, exp_alerts: []}
      - eval_time: 3m
        alertname: ActorlmTenantsFileFailing
        exp_alerts:
          - exp_labels: {job: actorlm, instance: a, severity: warning}
            exp_annotations:
              summary: a refused its tenants file, so the old keys and limits still hold.

  - name: a drain that does not end
    interval: 1m
    input_series:
      - series: 'actorlm_draining{job="actorlm", instance="a"}'
        values: 1x20
      - series: 'actorlm_draining{job="actorlm", instance="b"}'
        values: 1 1 0x20
    alert_rule_test:
      - {eval_time: 10m, alertname: ActorlmLeftDraining, exp_alerts: []}
      - eval_time: 16m
        alertname: ActorlmLeftDraining
        exp_alerts:
          - exp_labels: {job: actorlm, instance: a, severity: warning}
            exp_annotations:
              summary: a has refused new work for 15 minutes. Resume it or stop it.

  - name: one crash is not many
    interval: 1m
    input_series:
      - series: 'actorlm_restarts_total{job="actorlm", instance="a"}'
        values: 0+1x15
      - series: 'actorlm_restarts_total{job="actorlm", instance="b"}'
        values: 0 1x15
    alert_rule_test:
      - {eval_time: 1m, alertname: ActorlmSessionsRestarting, exp_alerts: []}
      - eval_time: 10m
        alertname: ActorlmSessionsRestarting
        exp_alerts:
          - exp_labels: {job: actorlm, instance: a, severity: warning}
            exp_annotations:
              summary: Session actors keep crashing on a. Its log has the cause.

  - name: probes neither hide errors nor count as them, and nor do refusals
    interval: 1m
    input_series:
      - series: 'actorlm_requests_total{job="actorlm", instance="a", route="/v1/chat/completions", tenant="acme", status="200"}'
        values: 0+90x20
      - series: 'actorlm_requests_total{job="actorlm", instance="a", route="/v1/chat/completions", tenant="acme", status="500"}'
        values: 0+10x20
      - series: 'actorlm_requests_total{job="actorlm", instance="a", route="/metrics/load", status="200"}'
        values: 0+6000x20
      - series: 'actorlm_requests_total{job="actorlm", instance="b", route="/v1/chat/completions", tenant="acme", status="200"}'
        values: 0+10x20
      - series: 'actorlm_requests_total{job="actorlm", instance="b", route="/v1/chat/completions", tenant="acme", status="429"}'
        values: 0+10x20
      - series: 'actorlm_requests_total{job="actorlm", instance="b", route="/v1/chat/completions", tenant="acme", status="499"}'
        values: 0+10x20
      - series: 'actorlm_requests_total{job="actorlm", instance="b", route="/health", status="503"}'
        values: 0+60x20
    alert_rule_test:
      - {eval_time: 5m, alertname: ActorlmServerErrors, exp_alerts: []}
      - eval_time: 15m
        alertname: ActorlmServerErrors
        exp_alerts:
          - exp_labels: {job: actorlm, instance: a, severity: critical}
            exp_annotations:
              summary: a fails 10% of its requests.

  - name: the queue is measured against its own limit
    interval: 1m
    input_series:
      - series: 'actorlm_queue_length{job="actorlm", instance="a"}'
        values: 90x10
      - series: 'actorlm_queue_limit{job="actorlm", instance="a"}'
        values: 100x10
      - series: 'actorlm_queue_length{job="actorlm", instance="b"}'
        values: 90x10
      - series: 'actorlm_queue_limit{job="actorlm", instance="b"}'
        values: 4096x10
    alert_rule_test:
      - {eval_time: 4m, alertname: ActorlmQueueNearlyFull, exp_alerts: []}
      - eval_time: 6m
        alertname: ActorlmQueueNearlyFull
        exp_alerts:
          - exp_labels: {job: actorlm, instance: a, severity: warning}
            exp_annotations:
              summary: The queue of a is 90% full. At --max-queue, requests get 429.

  - name: so is the history
    interval: 1m
    input_series:
      - series: 'actorlm_history_used_bytes{job="actorlm", instance="a"}'
        values: 95x35
      - series: 'actorlm_history_budget_bytes{job="actorlm", instance="a"}'
        values: 100x35
      - series: 'actorlm_history_used_bytes{job="actorlm", instance="b"}'
        values: 95x35
      - series: 'actorlm_history_budget_bytes{job="actorlm", instance="b"}'
        values: 200x35
    alert_rule_test:
      - {eval_time: 20m, alertname: ActorlmHistoryNearlyFull, exp_alerts: []}
      - eval_time: 31m
        alertname: ActorlmHistoryNearlyFull
        exp_alerts:
          - exp_labels: {job: actorlm, instance: a, severity: info}
            exp_annotations:
              summary: a is near --history-budget, at which it closes idle HTTP sessions or refuses work.

  - name: a burst of preemptions passes
    interval: 1m
    input_series:
      - series: 'actorlm_preemptions_total{job="actorlm", instance="a"}'
        values: 0+60x25
      - series: 'actorlm_preemptions_total{job="actorlm", instance="b"}'
        values: 0 500x25
    alert_rule_test:
      - {eval_time: 10m, alertname: ActorlmPreempting, exp_alerts: []}
      - eval_time: 20m
        alertname: ActorlmPreempting
        exp_alerts:
          - exp_labels: {job: actorlm, instance: a, severity: warning}
            exp_annotations:
              summary: a keeps taking KV from running sessions. Add a replica, or quantise the KV.

  - name: a tenth of first tokens are slow, or a hundredth
    interval: 1m
    input_series:
      - series: 'actorlm_time_to_first_token_seconds_bucket{job="actorlm", instance="a", le="4.096"}'
        values: 0+90x25
      - series: 'actorlm_time_to_first_token_seconds_bucket{job="actorlm", instance="a", le="8.192"}'
        values: 0+100x25
      - series: 'actorlm_time_to_first_token_seconds_bucket{job="actorlm", instance="a", le="+Inf"}'
        values: 0+100x25
      - series: 'actorlm_time_to_first_token_seconds_bucket{job="actorlm", instance="b", le="4.096"}'
        values: 0+99x25
      - series: 'actorlm_time_to_first_token_seconds_bucket{job="actorlm", instance="b", le="8.192"}'
        values: 0+100x25
      - series: 'actorlm_time_to_first_token_seconds_bucket{job="actorlm", instance="b", le="+Inf"}'
        values: 0+100x25
    alert_rule_test:
      - {eval_time: 10m, alertname: ActorlmSlowFirstToken, exp_alerts: []}
      - eval_time: 20m
        alertname: ActorlmSlowFirstToken
        exp_alerts:
          - exp_labels: {job: actorlm, instance: a, severity: warning}
            exp_annotations:
              summary: On a, one request in 20 waits over 5 s for its first token.

  - name: a tenant's refusals add up over replicas
    interval: 1m
    input_series:
      - series: 'actorlm_tenant_refusals_total{job="actorlm", instance="a", tenant="acme"}'
        values: 0+4x25
      - series: 'actorlm_tenant_refusals_total{job="actorlm", instance="b", tenant="acme"}'
        values: 0+4x25
      - series: 'actorlm_tenant_refusals_total{job="actorlm", instance="b", tenant="other"}'
        values: 0+4x25
    alert_rule_test:
      - {eval_time: 10m, alertname: ActorlmTenantAtLimit, exp_alerts: []}
      - eval_time: 22m
        alertname: ActorlmTenantAtLimit
        exp_alerts:
          - exp_labels: {job: actorlm, tenant: acme, severity: info}
            exp_annotations:
              summary: The tenant acme keeps getting 429 for its own limits.
