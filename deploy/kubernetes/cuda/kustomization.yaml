# One NVIDIA GPU for each replica. Name this under `components` in your own kustomization.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - name: actorlm
    newTag: cuda
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: actorlm
      spec:
        template:
          spec:
            tolerations:
              - key: nvidia.com/gpu
                operator: Exists
                effect: NoSchedule
            containers:
              - name: server
                resources:
                  requests:
                    memory: 64Gi
                  limits:
                    memory: 64Gi
                    nvidia.com/gpu: 1
