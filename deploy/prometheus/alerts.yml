# The thresholds for latency suit a GPU. Check changes with `promtool test rules alerts.test.yml`.
groups:
  - name: actorlm-health
    rules:
      - alert: ActorlmDown
        expr: up{job="actorlm"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. It is down or still loading, or the admin key is wrong."

      - alert: ActorlmAbsent
        expr: absent(up{job="actorlm"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Prometheus knows of no replica.

      - alert: ActorlmDeviceFailed
        expr: actorlm_healthy == 0
        labels:
          severity: critical
        annotations:
          summary: "The device of {{ $labels.instance }} has failed. Restart the server."

      - alert: ActorlmStateFolderFailing
        expr: actorlm_state_folder_failing == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot write its state folder. Check the disk."

      - alert: ActorlmTenantsFileFailing
        expr: actorlm_tenants_file_failing == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refused its tenants file, so the old keys and limits still hold."

      - alert: ActorlmLeftDraining
        expr: actorlm_draining == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has refused new work for 15 minutes. Resume it or stop it."

      - alert: ActorlmSessionsRestarting
        expr: increase(actorlm_restarts_total[15m]) > 3
        labels:
          severity: warning
        annotations:
          summary: "Session actors keep crashing on {{ $labels.instance }}. Its log has the cause."

      # Probes, scrapes and admin calls are left out: they would hide errors, and /health fails in every drain.
      - alert: ActorlmServerErrors
        expr: |
          sum by (job, instance) (rate(actorlm_requests_total{route!~"/health|/metrics.*|/grpc.*|.*(Admin|Storage|Tenant)Service.*", status=~"5.."}[5m]))
            / sum by (job, instance) (rate(actorlm_requests_total{route!~"/health|/metrics.*|/grpc.*|.*(Admin|Storage|Tenant)Service.*"}[5m]))
            > 0.05
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests."

  - name: actorlm-capacity
    rules:
      - alert: ActorlmQueueNearlyFull
        expr: actorlm_queue_length / actorlm_queue_limit > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The queue of {{ $labels.instance }} is {{ $value | humanizePercentage }} full. At --max-queue, requests get 429."

      - alert: ActorlmHistoryNearlyFull
        expr: actorlm_history_used_bytes / actorlm_history_budget_bytes > 0.9
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} is near --history-budget, at which it closes idle HTTP sessions or refuses work."

      # A full KV pool alone is normal, as idle sessions keep their pages until others need them.
      - alert: ActorlmPreempting
        expr: rate(actorlm_preemptions_total[5m]) > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps taking KV from running sessions. Add a replica, or quantise the KV."

      - alert: ActorlmSlowFirstToken
        expr: histogram_quantile(0.95, sum by (job, instance, le) (rate(actorlm_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "On {{ $labels.instance }}, one request in 20 waits over 5 s for its first token."

      - alert: ActorlmTenantAtLimit
        expr: sum by (job, tenant) (rate(actorlm_tenant_refusals_total[5m])) > 0.1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "The tenant {{ $labels.tenant }} keeps getting 429 for its own limits."
