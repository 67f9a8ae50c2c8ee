# llm-d's endpoint picker, which the gateway asks where each request should go.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: actorlm-picker
spec:
  # The map from sessions to replicas is in its memory. Two pickers would disagree.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: actorlm-picker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: actorlm-picker
    spec:
      serviceAccountName: actorlm-picker
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: picker
          image: ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.11.0
          args:
            - --pool-name=actorlm
            - --pool-namespace=$(NAMESPACE)
            - --config-file=/etc/picker/picker-config.yaml
            - --grpc-port=9002
            - --grpc-health-port=9003
            - --tracing=false
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          ports:
            - name: grpc
              containerPort: 9002
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
            limits:
              memory: 4Gi
          readinessProbe:
            grpc:
              port: 9003
              service: readiness
            periodSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/picker
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: actorlm-picker
---
apiVersion: v1
kind: Service
metadata:
  name: actorlm-picker
spec:
  selector:
    app.kubernetes.io/name: actorlm-picker
  ports:
    - name: grpc
      port: 9002
      targetPort: grpc
      appProtocol: http2
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: actorlm-picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: actorlm-picker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, watch]
  # It watches these where the cluster has them.
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: actorlm-picker
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: actorlm-picker
subjects:
  - kind: ServiceAccount
    name: actorlm-picker
