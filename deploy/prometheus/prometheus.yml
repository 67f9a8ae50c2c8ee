# An example. Paths are relative to this file, and the rules expect the job to be named actorlm.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: actorlm
    # The file holds the server's --admin-key.
    authorization:
      credentials_file: actorlm-admin-key
    # Name each replica, not the gateway.
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # In Kubernetes, use this instead, with your namespace:
    # dns_sd_configs:
    #   - names: [_http._tcp.actorlm.NAMESPACE.svc.cluster.local]
