apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: actorlm
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: actorlm
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: actorlm-picker
    port:
      number: 9002
    # Without the picker, a request goes to any replica. A chat is then slower, and a chain gets 404.
    failureMode: FailOpen
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: actorlm
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    # This leaves /metrics/load inside the cluster.
    - matches:
        - path:
            type: PathPrefix
            value: /v1
      backendRefs:
        - group: inference.networking.k8s.io
          kind: InferencePool
          name: actorlm
      # A gateway's default can be shorter than a long reply.
      timeouts:
        request: 30m
