# The replicas as an InferencePool. It needs a Gateway named inference-gateway whose class supports
# the Gateway API Inference Extension.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../replicas
  - pool.yaml
  - picker.yaml
configMapGenerator:
  - name: actorlm
    behavior: merge
    literals:
      # The picker sends no key.
      - ACTORLM_OPEN_LOAD_METRICS=true
  - name: actorlm-picker
    files:
      - picker-config.yaml
