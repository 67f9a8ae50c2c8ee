apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: actorlm
spec:
  maxUnavailable: 1
  # A replica that serves nobody does not hold up the drain of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: actorlm
