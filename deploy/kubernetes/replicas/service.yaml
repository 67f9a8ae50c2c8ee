# Gives each replica a lasting name, such as actorlm-0.actorlm. It balances nothing.
apiVersion: v1
kind: Service
metadata:
  name: actorlm
spec:
  clusterIP: None
  # Prometheus and admins need a replica most when it is not ready. The gateway checks health itself.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: actorlm
  ports:
    - name: http
      port: 8000
      targetPort: http
    - name: grpc
      port: 50051
      targetPort: grpc
