apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: actorlm
spec:
  # SGLang's gateway lists them by name; keep its --worker-urls in step.
  replicas: 2
  serviceName: actorlm
  podManagementPolicy: Parallel
  # Time for the gateway to take a new replica in before an update stops the next.
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/name: actorlm
  template:
    metadata:
      labels:
        app.kubernetes.io/name: actorlm
      annotations:
        kubectl.kubernetes.io/default-container: server
    spec:
      # The preStop sleep, ACTORLM_DRAIN_TIMEOUT, and time to write the state folder.
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      # Services would add variables that begin with ACTORLM_, as the flags do.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each mount would open the state files to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: actorlm
      containers:
        - name: server
          image: actorlm:cpu
          envFrom:
            - configMapRef:
                name: actorlm
            # ACTORLM_ADMIN_KEY, and HF_TOKEN for a gated model.
            - secretRef:
                name: actorlm-keys
          ports:
            - name: http
              containerPort: 8000
            - name: grpc
              containerPort: 50051
          # The default memory budgets are shares of the limit.
          resources:
            requests:
              cpu: "4"
              memory: 8Gi
            limits:
              memory: 8Gi
          # The ports open before the model loads, so only an answer shows that it has.
          # This allows half an hour for the download.
          startupProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 360
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 2
          # A restart mends a hang or a failed device. It would undo an admin's drain and would not
          # mend a full disk, and /health gives 503 for those too.
          livenessProbe:
            exec:
              command:
                - sh
                - -c
                - actorlm admin stats --json | grep -q '"failure":null'
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 3
          # SIGTERM starts the drain, which refuses new work. First let whatever follows the pod's
          # state stop sending any.
          lifecycle:
            preStop:
              sleep:
                seconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: state
              mountPath: /var/lib/actorlm
            - name: cache
              mountPath: /var/cache/actorlm
            - name: tenants
              mountPath: /etc/actorlm
              readOnly: true
            - name: tmp
              mountPath: /tmp
        # Kubernetes updates a mounted Secret without telling anyone, so a revoked key would stay good.
        - name: reload-tenants
          image: actorlm:cpu
          command:
            - tini
            - -g
            - --
            - sh
            - -c
            - |
              while sleep 10; do
                current=$(sha256sum /etc/actorlm/tenants.toml)
                if [ "$current" != "$loaded" ] && actorlm admin reload-tenants; then
                  loaded=$current
                fi
              done
          env:
            - name: ACTORLM_ADMIN_KEY
              valueFrom:
                secretKeyRef:
                  name: actorlm-keys
                  key: ACTORLM_ADMIN_KEY
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
            limits:
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tenants
              mountPath: /etc/actorlm
              readOnly: true
      volumes:
        - name: tenants
          secret:
            secretName: actorlm-tenants
            defaultMode: 0440
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
    # Models and compiled kernels. It is apart, so that a download cannot fill the state's disk.
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 50Gi
