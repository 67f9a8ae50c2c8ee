# A session stays on its replica, and a new one goes where the queue is short and KV is free.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: metrics-data-source
    parameters:
      path: /metrics/load
  - type: core-metrics-extractor
  - type: session-affinity-filter
    parameters:
      strategy: session_id
      sessionIdConfig:
        # In the order in which the server reads them.
        sources:
          - header: x-session-id
          - header: x-smg-routing-key
          - header: x-claude-code-session-id
        # As long as the server keeps an idle session.
        evictionTtlSeconds: 86400
  - type: queue-scorer
  - type: kv-cache-utilization-scorer
dataLayer:
  sources:
    - pluginRef: metrics-data-source
      extractors:
        - pluginRef: core-metrics-extractor
schedulingProfiles:
  - name: default
    plugins:
      - pluginRef: session-affinity-filter
      - pluginRef: queue-scorer
      - pluginRef: kv-cache-utilization-scorer
