{{- range include "ropeway.models" . | fromJsonArray }}
{{- $model := . }}
{{- $name := include "ropeway.workers" . }}
{{- with .Values.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "ropeway.labels" (list $model "worker") | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  behavior: {{- toYaml .behavior | nindent 4 }}
  # Each is a sum over one model. They are External because most of the queue is in the routers' pods.
  metrics:
    {{- range $metric, $target := dict
      "ropeway_requests_waiting" .waitingPerWorker
      "ropeway_kv_cache_usage_ratio" .kvCacheUsage
      "ropeway_seat_usage_ratio" .seatUsage }}
    - type: External
      external:
        metric:
          name: {{ $metric }}
          selector:
            matchLabels: {fleet: {{ include "ropeway.fleet" $model }}}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
