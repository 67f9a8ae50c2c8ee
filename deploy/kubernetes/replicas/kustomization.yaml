# The replicas without a gateway. They need the Secrets actorlm-keys and actorlm-tenants.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - statefulset.yaml
  - service.yaml
  - disruption-budget.yaml
configMapGenerator:
  # Each flag of `actorlm serve` is ACTORLM_<FLAG>. A change here restarts the replicas in turn.
  - name: actorlm
    literals:
      - ACTORLM_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - ACTORLM_TENANTS=/etc/actorlm/tenants.toml
      - ACTORLM_DRAIN_TIMEOUT=60s
      - ACTORLM_LOG_FORMAT=json
