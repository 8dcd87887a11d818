{{- $role := list . "worker" }}
{{- $worker := .Values.worker }}
{{- $gpu := eq $worker.device "cuda" }}
{{- $resources := deepCopy $worker.resources }}
{{- $tolerations := $worker.tolerations }}
{{- if $gpu }}
  {{- $resources = merge $resources (dict "limits" (dict $worker.gpuResource 1)) }}
  {{- $tolerations = append $tolerations (dict "key" $worker.gpuResource "operator" "Exists" "effect" "NoSchedule") }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "ropeway.name" . }}-worker
  labels: {{- include "ropeway.labels" $role | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int $worker.replicas }}
  {{- end }}
  minReadySeconds: {{ int $worker.minReadySeconds }}
  progressDeadlineSeconds: {{ add $worker.drainTimeoutSeconds $worker.startupSeconds $worker.minReadySeconds 600 }}
  strategy:
    {{- if $gpu }}
    # With every GPU taken, an extra pod would never start.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "ropeway.selector" $role | nindent 6 }}
  template:
    metadata: {{- include "ropeway.podMetadata" $role | nindent 6 }}
    spec:
      {{- include "ropeway.pod" $role | nindent 6 }}
      tolerations: {{ toJson $tolerations }}
      containers:
        - {{- include "ropeway.container" $role | nindent 10 }}
          args:
            - worker
            - {{ quote .Values.model }}
            - --device={{ $worker.device }}
            - --listen={{ ternary "[::]" "0.0.0.0" .Values.ipv6 }}:50061
            - {{ printf "--host=%s" (include "ropeway.host" .) | quote }}
            - --http-port=8000
            - --drain-timeout={{ int $worker.drainTimeoutSeconds }}
            {{- if .Values.secrets.curve }}
            - --curve-keys=/etc/ropeway/curve/worker.toml
            {{- else }}
            - --insecure
            {{- end }}
            {{- include "ropeway.flags" $role | trim | nindent 12 }}
          ports:
            - {name: link, containerPort: 50061}
            - {name: http, containerPort: 8000}
          {{- /* /healthz passes for as long as a worker loads, so only /readyz can find a start that hangs. */}}
          {{- include "ropeway.probes" (list . "worker" "/readyz" "HTTP") | nindent 10 }}
          resources: {{- toYaml $resources | nindent 12 }}
          volumeMounts: {{- include "ropeway.mounts" $role | nindent 12 }}
      volumes: {{- include "ropeway.volumes" $role | nindent 8 }}
