#!/usr/bin/env bash
# SGLang's model gateway in front of actorlm replicas. It needs `pip install sglang-router`.
#
#   deploy/gateway.sh http://127.0.0.1:8001 http://127.0.0.1:8002
#
# The manual policy keeps each `x-smg-routing-key` on one replica for as long as that is healthy.
# The circuit breaker counts refusals as failures, so one client with a wrong key could shut out all.
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: $0 REPLICA_URL..." >&2; exit 2; }

exec "${PYTHON:-python3}" -m sglang_router.launch_router \
    --host 127.0.0.1 --port "${GATEWAY_PORT:-30000}" \
    --prometheus-host 127.0.0.1 --prometheus-port "${GATEWAY_METRICS_PORT:-29000}" \
    --policy manual --disable-circuit-breaker \
    --health-check-interval-secs 1 --health-failure-threshold 2 --health-success-threshold 1 \
    --worker-urls "$@"
