apiVersion: apps/v1
kind: Deployment
metadata:
  name: actorlm-gateway
spec:
  # The map from routing keys to replicas is in its memory. Two gateways would disagree.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: actorlm-gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: actorlm-gateway
    spec:
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: gateway
          image: actorlm-gateway:0.3.2
          args:
            - --host=0.0.0.0
            - --port=30000
            # Keeps each x-smg-routing-key on one replica for as long as that is healthy.
            - --policy=manual
            # As long as the server keeps an idle session.
            - --max-idle-secs=86400
            - --health-check-interval-secs=1
            - --health-failure-threshold=2
            - --health-success-threshold=1
            # Tries for 3.5 s, which outlasts the two checks that take a draining replica out.
            - --retry-max-retries=4
            - --retry-initial-backoff-ms=500
            - --retry-backoff-multiplier=2
            # It counts refusals as failures, so one client could shut a replica off for all.
            - --disable-circuit-breaker
            # Its own store of conversations asks for no key, and knows no tenants.
            - --history-backend=none
            # Without this any client could add a replica, and be sent the others' keys.
            - --control-plane-api-keys=admin:admin:admin:$(GATEWAY_ADMIN_KEY)
            - --max-payload-size=8388608
            - --shutdown-grace-period-secs=75
            # Names, not discovery by address: a replica that restarts is then the same one.
            - --worker-urls
            - http://actorlm-0.actorlm:8000
            - http://actorlm-1.actorlm:8000
          env:
            - name: GATEWAY_ADMIN_KEY
              valueFrom:
                secretKeyRef:
                  name: actorlm-gateway
                  key: GATEWAY_ADMIN_KEY
          ports:
            - name: http
              containerPort: 30000
            - name: metrics
              containerPort: 29000
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
            limits:
              memory: 2Gi
          readinessProbe:
            httpGet:
              path: /readiness
              port: http
            periodSeconds: 5
            timeoutSeconds: 4
          livenessProbe:
            httpGet:
              path: /liveness
              port: http
            initialDelaySeconds: 20
            periodSeconds: 20
            timeoutSeconds: 10
          lifecycle:
            preStop:
              sleep:
                seconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: actorlm-gateway
spec:
  selector:
    app.kubernetes.io/name: actorlm-gateway
  ports:
    - name: http
      port: 80
      targetPort: http
