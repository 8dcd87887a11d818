# Values for the prometheus-adapter chart: the three metrics that ropeway's autoscaler asks for.
rules:
  external:
    - seriesQuery: ropeway_requests_waiting{fleet!=""}
      resources: &namespaced
        overrides:
          namespace: {resource: namespace}
      metricsQuery: sum(ropeway_requests_waiting{<<.LabelMatchers>>})
    - seriesQuery: ropeway_kv_cache_usage_ratio{fleet!=""}
      resources: *namespaced
      metricsQuery: sum(ropeway_kv_cache_usage_ratio{<<.LabelMatchers>>})
    - seriesQuery: ropeway_requests_running{fleet!=""}
      resources: *namespaced
      name: {as: ropeway_seat_usage_ratio}
      metricsQuery: sum(ropeway_requests_running{<<.LabelMatchers>>} / (ropeway_max_sequences{<<.LabelMatchers>>} > 0))
