# The replicas behind SGLang's model gateway. It needs the Secret actorlm-gateway too.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../replicas
  - gateway.yaml
