{{- $name := include "ropeway.name" . }}
{{- with .Values.autoscaling }}
{{- if .enabled -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}-worker
  labels: {{- include "ropeway.labels" (list $ "worker") | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-worker}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  behavior: {{- toYaml .behavior | nindent 4 }}
  # Each is a sum over the fleet. They are External because most of the queue is in the routers' pods.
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
            matchLabels: {fleet: {{ $name }}}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- end }}
{{- end }}
{{- end }}
