{{- range include "ropeway.models" . | fromJsonArray }}
{{- $name := include "ropeway.workers" . }}
{{- $role := list . "worker" }}
{{- $worker := .Values.worker }}
{{- $gpu := eq $worker.device "cuda" }}
{{- $ranks := int ($worker.tensorParallelSize | default 1) }}
{{- $lora := .Values.lora }}
{{- $disk := .Values.kvCache.disk }}
{{- $surge := include "ropeway.maxSurge" . }}
{{- $grace := add (max $worker.drainTimeoutSeconds .Values.router.drainTimeoutSeconds) 10 }}
{{- $resources := deepCopy $worker.resources }}
{{- $tolerations := $worker.tolerations }}
{{- if $gpu }}
  {{- $resources = merge $resources (dict "limits" (dict $worker.gpuResource $ranks)) }}
  {{- $tolerations = append $tolerations (dict "key" $worker.gpuResource "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "ropeway.labels" $role | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int $worker.replicas }}
  {{- end }}
  minReadySeconds: {{ int $worker.minReadySeconds }}
  progressDeadlineSeconds: {{ add $grace $worker.startupSeconds $worker.minReadySeconds 600 }}
  strategy:
    rollingUpdate: {maxSurge: {{ $surge }}, maxUnavailable: {{ eq $surge "0" | ternary 1 0 }}}
  selector:
    matchLabels: {{- include "ropeway.selector" $role | nindent 6 }}
  template:
    metadata: {{- include "ropeway.podMetadata" $role | nindent 6 }}
    spec:
      {{- include "ropeway.pod" $role | nindent 6 }}
      # A worker finishes the answers that no other can take over.
      terminationGracePeriodSeconds: {{ $grace }}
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
            {{- if gt $ranks 1 }}
            - --tensor-parallel-size={{ $ranks }}
            {{- end }}
            {{- if $lora.enabled }}
            - --lora-file=/etc/ropeway/lora/adapters.toml
            {{- end }}
            {{- if not (has (toString .Values.kvCache.hostGiB) (list "auto" "<nil>")) }}
            - --kv-host-gib={{ .Values.kvCache.hostGiB }}
            {{- end }}
            {{- if $disk.enabled }}
            # The worker makes this folder, so that it is the pod's user's alone, whoever owns the volume.
            - --kv-disk=/kv/{{ $name }}
            - --kv-disk-gib={{ int $disk.sizeGiB }}
            {{- end }}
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
            {{- if gt $ranks 1 }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- if $lora.enabled }}
            - {name: lora, mountPath: /etc/ropeway/lora, readOnly: true}
            {{- end }}
            {{- if $disk.enabled }}
            - {name: kv, mountPath: /kv}
            {{- end }}
      volumes: {{- include "ropeway.volumes" $role | nindent 8 }}
        {{- if gt $ranks 1 }}
        # NCCL's guide suggests 1 GiB, and a container has 64 MiB. Only what is used takes memory.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $ranks }}Gi}
        {{- end }}
        {{- if $lora.enabled }}
        - name: lora
          configMap: {name: {{ include "ropeway.adapters" . }}}
        {{- end }}
        {{- if $disk.enabled }}
        - name: kv
          persistentVolumeClaim: {claimName: {{ $disk.existingClaim | default (printf "%s-kv" $name) | quote }}}
        {{- end }}
{{- end }}
