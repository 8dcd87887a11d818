# For `promtool test rules`. Each case has series that must fire its alert, beside near misses that must not.
rule_files: [../../deploy/helm/ropeway/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a fleet whose routers are down or deleted, but not one with a router left, nor another job
    interval: 1m
    input_series:
      - {series: 'up{job="ropeway"}', values: 0x20}
      - {series: 'ropeway_workers_ready{namespace="deleted"}', values: 2x4 stale}
      - {series: 'up{job="ropeway-router", namespace="fine", instance="a"}', values: 0x20}
      - {series: 'ropeway_workers_ready{namespace="fine", instance="b"}', values: 2x20}
      - {series: 'up{job="node", namespace="other"}', values: 0x20}
    alert_rule_test:
      - {alertname: RopewayNoRouter, eval_time: 1m, exp_alerts: []}
      - alertname: RopewayNoRouter
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No router answers scrapes."
              runbook: docs/operations.md#ropewaynorouter
          - exp_labels: {severity: critical, namespace: deleted}
            exp_annotations:
              summary: "No router answers scrapes."
              runbook: docs/operations.md#ropewaynorouter

  - name: routers with no worker, but not for a moment
    interval: 1m
    input_series:
      - {series: 'ropeway_workers_ready{namespace="bad", instance="a"}', values: 0x9}
      - {series: 'ropeway_workers_ready{namespace="bad", instance="b"}', values: 0x9}
      - {series: 'ropeway_workers_ready{namespace="blip"}', values: 1 1 1 1 0 0 1}
    alert_rule_test:
      - {alertname: RopewayNoWorkers, eval_time: 1m, exp_alerts: []}
      - alertname: RopewayNoWorkers
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: bad}
            exp_annotations:
              summary: "Routers with no ready worker: 2."
              runbook: docs/operations.md#ropewaynoworkers

  - name: lasting failures, but not one burst, nor callers that leave or do not read
    interval: 1m
    input_series:
      - {series: 'ropeway_requests_finished_total{reason="eos"}', values: 0+90x20}
      - {series: 'ropeway_requests_finished_total{reason="internal"}', values: 0+4x20}
      - {series: 'ropeway_requests_refused_total{reason="no_worker"}', values: 0+6x20}
      - {series: 'ropeway_requests_finished_total{namespace="fine", reason="cancelled"}', values: 0+50x20}
      - {series: 'ropeway_requests_finished_total{namespace="fine", reason="slow_reader"}', values: 0+50x20}
      - {series: 'ropeway_requests_finished_total{namespace="fine", reason="worker_lost"}', values: 0x7 100x12}
      - {series: 'ropeway_requests_refused_total{namespace="fine", reason="no_worker"}', values: 0x20}
    alert_rule_test:
      - {alertname: RopewayRequestsFailing, eval_time: 5m, exp_alerts: []}
      - alertname: RopewayRequestsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "10% of requests fail by the server's fault."
              runbook: docs/operations.md#ropewayrequestsfailing

  - name: a full queue, even among many quota refusals, but not quotas alone
    interval: 1m
    input_series:
      - {series: 'ropeway_requests_finished_total{namespace="bad", reason="eos"}', values: 0+80x20}
      - {series: 'ropeway_requests_refused_total{namespace="bad", reason="queue_full"}', values: 0+20x20}
      - {series: 'ropeway_requests_refused_total{namespace="bad", reason="quota"}', values: 0+9000x20}
      - {series: 'ropeway_requests_finished_total{namespace="fine", reason="eos"}', values: 0+80x20}
      - {series: 'ropeway_requests_refused_total{namespace="fine", reason="queue_full"}', values: 0+1x20}
      - {series: 'ropeway_requests_refused_total{namespace="fine", reason="quota"}', values: 0+9000x20}
    alert_rule_test:
      - {alertname: RopewayOverloaded, eval_time: 9m, exp_alerts: []}
      - alertname: RopewayOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: "20% of requests are refused for lack of room."
              runbook: docs/operations.md#ropewayoverloaded

  - name: slow first tokens, but not a few
    interval: 1m
    input_series:
      - {series: 'ropeway_time_to_first_token_seconds_bucket{namespace="bad", le="1"}', values: 0x20}
      - {series: 'ropeway_time_to_first_token_seconds_bucket{namespace="bad", le="11"}', values: 0+100x20}
      - {series: 'ropeway_time_to_first_token_seconds_bucket{namespace="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'ropeway_time_to_first_token_seconds_bucket{namespace="fine", le="1"}', values: 0+97x20}
      - {series: 'ropeway_time_to_first_token_seconds_bucket{namespace="fine", le="11"}', values: 0+100x20}
      - {series: 'ropeway_time_to_first_token_seconds_bucket{namespace="fine", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: RopewaySlowFirstToken, eval_time: 9m, exp_alerts: []}
      - alertname: RopewaySlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: "The p95 time to the first token is 10.5s."
              runbook: docs/operations.md#ropewayslowfirsttoken

  - name: long gaps between tokens, but not a few
    interval: 1m
    input_series:
      - {series: 'ropeway_inter_token_latency_seconds_bucket{namespace="bad", le="0.1"}', values: 0x20}
      - {series: 'ropeway_inter_token_latency_seconds_bucket{namespace="bad", le="1.1"}', values: 0+100x20}
      - {series: 'ropeway_inter_token_latency_seconds_bucket{namespace="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'ropeway_inter_token_latency_seconds_bucket{namespace="fine", le="0.1"}', values: 0+97x20}
      - {series: 'ropeway_inter_token_latency_seconds_bucket{namespace="fine", le="1.1"}', values: 0+100x20}
      - {series: 'ropeway_inter_token_latency_seconds_bucket{namespace="fine", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: RopewaySlowStreams, eval_time: 9m, exp_alerts: []}
      - alertname: RopewaySlowStreams
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: "The p95 gap between tokens is 1.05s."
              runbook: docs/operations.md#ropewayslowstreams

  - name: a full cache with preemptions, but neither alone
    interval: 1m
    input_series:
      - {series: 'ropeway_kv_cache_usage_ratio{worker="0"}', values: 0.97x20}
      - {series: 'ropeway_preemptions_total{worker="0"}', values: 0+60x20}
      - {series: 'ropeway_kv_cache_usage_ratio{worker="1"}', values: 0.97x20}
      - {series: 'ropeway_preemptions_total{worker="1"}', values: 5x20}
      - {series: 'ropeway_kv_cache_usage_ratio{worker="2"}', values: 0.3x20}
      - {series: 'ropeway_preemptions_total{worker="2"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: RopewayKvCacheFull, eval_time: 9m, exp_alerts: []}
      - alertname: RopewayKvCacheFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, worker: "0"}
            exp_annotations:
              summary: "A worker keeps preempting because its KV cache is full."
              runbook: docs/operations.md#ropewaykvcachefull

  - name: memory near its limit, but not a GPU filled as planned
    interval: 1m
    input_series:
      - {series: 'ropeway_device_memory_used_bytes{instance="a"}', values: 99x20}
      - {series: 'ropeway_device_memory_limit_bytes{instance="a"}', values: 100x20}
      - {series: 'ropeway_device_memory_used_bytes{instance="b"}', values: 91x20}
      - {series: 'ropeway_device_memory_limit_bytes{instance="b"}', values: 100x20}
    alert_rule_test:
      - {alertname: RopewayMemoryNearLimit, eval_time: 9m, exp_alerts: []}
      - alertname: RopewayMemoryNearLimit
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "A worker's device has 99% of its memory in use."
              runbook: docs/operations.md#ropewaymemorynearlimit

  - name: a hung worker, but not an idle or a slow one
    interval: 1m
    input_series:
      - {series: 'ropeway_requests_running{instance="hung"}', values: 4x20}
      - {series: 'ropeway_iteration_duration_seconds_count{instance="hung"}', values: 0+100x4 400x15}
      - {series: 'ropeway_requests_running{instance="idle"}', values: 0x20}
      - {series: 'ropeway_iteration_duration_seconds_count{instance="idle"}', values: 400x20}
      - {series: 'ropeway_requests_running{instance="slow"}', values: 4x20}
      - {series: 'ropeway_iteration_duration_seconds_count{instance="slow"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: RopewayWorkerStalled, eval_time: 5m, exp_alerts: []}
      - alertname: RopewayWorkerStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: hung}
            exp_annotations:
              summary: "A worker holds requests and completes no iteration."
              runbook: docs/operations.md#ropewayworkerstalled

  - name: three restarts, but not one, nor long ago
    interval: 1m
    input_series:
      - {series: 'ropeway_busy_seconds_total{instance="a"}', values: 9 1 9 stale _ 1 9 1+9x50}
      - {series: 'ropeway_busy_seconds_total{instance="b"}', values: 9 1+9x50}
      - {series: 'ropeway_max_sequences{worker="0"}', values: 8 0 8 0 0 8 8 0 8x50}
      - {series: 'ropeway_max_sequences{worker="1"}', values: 8 0 8x50}
    alert_rule_test:
      - {alertname: RopewayWorkerRestarting, eval_time: 6m, exp_alerts: []}
      - alertname: RopewayWorkerRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "A worker has restarted 3 times in 30 minutes."
              runbook: docs/operations.md#ropewayworkerrestarting
          - exp_labels: {severity: warning, worker: "0"}
            exp_annotations:
              summary: "A worker has restarted 3 times in 30 minutes."
              runbook: docs/operations.md#ropewayworkerrestarting
      - {alertname: RopewayWorkerRestarting, eval_time: 45m, exp_alerts: []}

  - name: one late router among others
    interval: 1m
    input_series:
      - {series: 'ropeway_event_loop_lag_seconds_bucket{instance="a", le="0.01"}', values: 0x20}
      - {series: 'ropeway_event_loop_lag_seconds_bucket{instance="a", le="0.11"}', values: 0+100x20}
      - {series: 'ropeway_event_loop_lag_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x20}
      - {series: 'ropeway_event_loop_lag_seconds_bucket{instance="b", le="0.01"}', values: 0+97x20}
      - {series: 'ropeway_event_loop_lag_seconds_bucket{instance="b", le="0.11"}', values: 0+100x20}
      - {series: 'ropeway_event_loop_lag_seconds_bucket{instance="b", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: RopewayRouterSaturated, eval_time: 9m, exp_alerts: []}
      - alertname: RopewayRouterSaturated
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "A router's event loop runs 100ms late at p90."
              runbook: docs/operations.md#ropewayroutersaturated

  - name: a file that one process rejects, but not one that was soon put right
    interval: 1m
    input_series:
      - {series: 'ropeway_config_reload_successful{file="tls", instance="a"}', values: 0x20}
      - {series: 'ropeway_config_reload_successful{file="tls", instance="b"}', values: 1x20}
      - {series: 'ropeway_config_reload_successful{file="tenants", instance="a"}', values: 1x4 0 0 0 1x10}
    alert_rule_test:
      - {alertname: RopewayReloadFailed, eval_time: 4m, exp_alerts: []}
      - alertname: RopewayReloadFailed
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, file: tls}
            exp_annotations:
              summary: "A change to tls was rejected, and the old settings are still in force."
              runbook: docs/operations.md#ropewayreloadfailed

  - name: one worker of two has replaced kernels, until it is restarted
    interval: 1m
    input_series:
      - {series: 'ropeway_kernel_fallbacks{instance="a"}', values: 2x10 0x10}
      - {series: 'ropeway_kernel_fallbacks{instance="b"}', values: 0x20}
    alert_rule_test:
      - alertname: RopewayKernelFallback
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A worker runs slowly, because 2 of its kernels failed their check."
              runbook: docs/operations.md#ropewaykernelfallback
      - {alertname: RopewayKernelFallback, eval_time: 15m, exp_alerts: []}

  - name: the certificate that expires first, until it is renewed
    interval: 1m
    input_series:
      - {series: 'ropeway_tls_certificate_expiry_timestamp_seconds{instance="a"}', values: 87300x19 7776000x10}
      - {series: 'ropeway_tls_certificate_expiry_timestamp_seconds{instance="b"}', values: 7776000x30}
    alert_rule_test:
      - alertname: RopewayCertificateExpiring
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A router's TLS certificate expires in 1d 0h 0m 0s."
              runbook: docs/operations.md#ropewaycertificateexpiring
      - {alertname: RopewayCertificateExpiring, eval_time: 25m, exp_alerts: []}

  - name: a target that stays down, but not a restart, nor another job
    interval: 1m
    input_series:
      - {series: 'up{job="llm/ropeway-worker", instance="a"}', values: 0x20}
      - {series: 'up{job="llm/ropeway-worker", instance="b"}', values: 1x8 0x4 1x6}
      - {series: 'up{job="node", instance="c"}', values: 0x20}
    alert_rule_test:
      - {alertname: RopewayTargetDown, eval_time: 9m, exp_alerts: []}
      - alertname: RopewayTargetDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: llm/ropeway-worker, instance: a}
            exp_annotations:
              summary: "a does not answer scrapes."
              runbook: docs/operations.md#ropewaytargetdown

  - name: the troubles of a quiet model, beside a busy one that is well
    interval: 1m
    input_series:
      - {series: 'ropeway_workers_ready{model="quiet"}', values: 0x20}
      - {series: 'ropeway_workers_ready{model="busy"}', values: 2x20}
      - {series: 'ropeway_requests_finished_total{model="quiet", reason="worker_lost"}', values: 0+1x20}
      - {series: 'ropeway_requests_finished_total{model="busy", reason="worker_lost"}', values: 0x20}
      - {series: 'ropeway_requests_finished_total{model="quiet", reason="eos"}', values: 0+2x20}
      - {series: 'ropeway_requests_finished_total{model="busy", reason="eos"}', values: 0+9000x20}
      - {series: 'ropeway_requests_refused_total{model="quiet", reason="no_worker"}', values: 0+1x20}
      - {series: 'ropeway_requests_refused_total{model="busy", reason="no_worker"}', values: 0x20}
      - {series: 'ropeway_requests_refused_total{model="quiet", reason="queue_full"}', values: 0+1x20}
      - {series: 'ropeway_requests_refused_total{model="busy", reason="queue_full"}', values: 0x20}
      - {series: 'ropeway_time_to_first_token_seconds_bucket{model="quiet", le="0.25"}', values: 0x20}
      - {series: 'ropeway_time_to_first_token_seconds_bucket{model="busy", le="0.25"}', values: 0+9000x20}
      - {series: 'ropeway_time_to_first_token_seconds_bucket{model="quiet", le="10.25"}', values: 0+2x20}
      - {series: 'ropeway_time_to_first_token_seconds_bucket{model="busy", le="10.25"}', values: 0+9000x20}
      - {series: 'ropeway_time_to_first_token_seconds_bucket{model="quiet", le="+Inf"}', values: 0+2x20}
      - {series: 'ropeway_time_to_first_token_seconds_bucket{model="busy", le="+Inf"}', values: 0+9000x20}
      - {series: 'ropeway_inter_token_latency_seconds_bucket{model="quiet", le="0.25"}', values: 0x20}
      - {series: 'ropeway_inter_token_latency_seconds_bucket{model="busy", le="0.25"}', values: 0+9000x20}
      - {series: 'ropeway_inter_token_latency_seconds_bucket{model="quiet", le="10.25"}', values: 0+2x20}
      - {series: 'ropeway_inter_token_latency_seconds_bucket{model="busy", le="10.25"}', values: 0+9000x20}
      - {series: 'ropeway_inter_token_latency_seconds_bucket{model="quiet", le="+Inf"}', values: 0+2x20}
      - {series: 'ropeway_inter_token_latency_seconds_bucket{model="busy", le="+Inf"}', values: 0+9000x20}
    alert_rule_test:
      - alertname: RopewayNoWorkers
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, model: quiet}
            exp_annotations:
              summary: "Routers with no ready worker: 1."
              runbook: docs/operations.md#ropewaynoworkers
      - alertname: RopewayRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, model: quiet}
            exp_annotations:
              summary: "50% of requests fail by the server's fault."
              runbook: docs/operations.md#ropewayrequestsfailing
      - alertname: RopewayOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: quiet}
            exp_annotations:
              summary: "25% of requests are refused for lack of room."
              runbook: docs/operations.md#ropewayoverloaded
      - alertname: RopewaySlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: quiet}
            exp_annotations:
              summary: "The p95 time to the first token is 9.75s."
              runbook: docs/operations.md#ropewayslowfirsttoken
      - alertname: RopewaySlowStreams
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: quiet}
            exp_annotations:
              summary: "The p95 gap between tokens is 9.75s."
              runbook: docs/operations.md#ropewayslowstreams
