# Prometheus alert rules. A fleet is a namespace; series with no such label are one fleet.
# Each model is judged alone, so that a busy one does not hide the outage of a quiet one.
# The scrape job's name must contain "ropeway". Set the two latency thresholds to what you have promised callers.
groups:
  - name: ropeway
    rules:
      - alert: RopewayNoRouter
        # Deleted pods leave no `up` series, so a fleet is also known by having had a router in the last hour.
        expr: |
          (
            group by (namespace) (up{job=~".*ropeway.*"})
            or group by (namespace) (last_over_time(ropeway_workers_ready[1h]))
          )
          unless group by (namespace) (ropeway_workers_ready)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router answers scrapes.
          runbook: docs/operations.md#ropewaynorouter

      - alert: RopewayNoWorkers
        expr: count by (namespace, model) (ropeway_workers_ready == 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Routers with no ready worker: {{ $value }}."
          runbook: docs/operations.md#ropewaynoworkers

      - alert: RopewayRequestsFailing
        expr: |
          (
            sum by (namespace, model) (rate(ropeway_requests_finished_total{reason=~"worker_lost|shutdown|internal"}[5m]))
            + sum by (namespace, model) (rate(ropeway_requests_refused_total{reason="no_worker"}[5m]))
          ) / (
            sum by (namespace, model) (rate(ropeway_requests_finished_total[5m]))
            + sum by (namespace, model) (rate(ropeway_requests_refused_total{reason="no_worker"}[5m]))
          ) > 0.01
        # Longer than the window, so that one bad moment does not page.
        for: 6m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail by the server's fault."
          runbook: docs/operations.md#ropewayrequestsfailing

      - alert: RopewayOverloaded
        # A flood of requests that are invalid or over quota must not hide the share of good ones turned away.
        expr: |
          sum by (namespace, model) (
            rate(ropeway_requests_refused_total{reason=~"queue_full|queue_timeout|deadline"}[5m])
          ) / (
            sum by (namespace, model) (rate(ropeway_requests_finished_total[5m]))
            + sum by (namespace, model) (
              rate(ropeway_requests_refused_total{reason=~"queue_full|queue_timeout|deadline"}[5m])
            )
          ) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused for lack of room."
          runbook: docs/operations.md#ropewayoverloaded

      - alert: RopewaySlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (namespace, model, le) (rate(ropeway_time_to_first_token_seconds_bucket[5m])))
          > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p95 time to the first token is {{ $value | humanizeDuration }}."
          runbook: docs/operations.md#ropewayslowfirsttoken

      - alert: RopewaySlowStreams
        expr: |
          histogram_quantile(0.95, sum by (namespace, model, le) (rate(ropeway_inter_token_latency_seconds_bucket[5m])))
          > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p95 gap between tokens is {{ $value | humanizeDuration }}."
          runbook: docs/operations.md#ropewayslowstreams

      - alert: RopewayKvCacheFull
        # A full cache alone is memory well used, and preemption alone is priority at work.
        expr: |
          avg_over_time(ropeway_kv_cache_usage_ratio[5m]) > 0.9 and rate(ropeway_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A worker keeps preempting because its KV cache is full.
          runbook: docs/operations.md#ropewaykvcachefull

      - alert: RopewayMemoryNearLimit
        expr: ropeway_device_memory_used_bytes / ropeway_device_memory_limit_bytes > 0.97
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A worker's device has {{ $value | humanizePercentage }} of its memory in use."
          runbook: docs/operations.md#ropewaymemorynearlimit

      - alert: RopewayWorkerStalled
        expr: ropeway_requests_running > 0 and rate(ropeway_iteration_duration_seconds_count[2m]) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A worker holds requests and completes no iteration.
          runbook: docs/operations.md#ropewayworkerstalled

      - alert: RopewayWorkerRestarting
        # Under `ropeway serve` a worker's counters outlive it, but it has no slots while it is away.
        expr: resets(ropeway_busy_seconds_total[30m]) >= 3 or resets(ropeway_max_sequences[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "A worker has restarted {{ $value }} times in 30 minutes."
          runbook: docs/operations.md#ropewayworkerrestarting

      - alert: RopewayKernelFallback
        expr: max by (namespace, model) (ropeway_kernel_fallbacks) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A worker runs slowly, because {{ $value }} of its kernels failed their check."
          runbook: docs/operations.md#ropewaykernelfallback

      - alert: RopewayRouterSaturated
        expr: |
          histogram_quantile(0.9, sum by (namespace, instance, le) (rate(ropeway_event_loop_lag_seconds_bucket[5m])))
          > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A router's event loop runs {{ $value | humanizeDuration }} late at p90."
          runbook: docs/operations.md#ropewayroutersaturated

      - alert: RopewayReloadFailed
        expr: min by (namespace, file) (ropeway_config_reload_successful) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A change to {{ $labels.file }} was rejected, and the old settings are still in force."
          runbook: docs/operations.md#ropewayreloadfailed

      - alert: RopewayCertificateExpiring
        # Lower the threshold if your certificates are issued for a few weeks or less.
        expr: min by (namespace) (ropeway_tls_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A router's TLS certificate expires in {{ $value | humanizeDuration }}."
          runbook: docs/operations.md#ropewaycertificateexpiring

      - alert: RopewayTargetDown
        expr: up{job=~".*ropeway.*"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          runbook: docs/operations.md#ropewaytargetdown
