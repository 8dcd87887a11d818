{{- /* Takes a list: the root or a model, the component, and the claim's name, storage class and size. */}}
{{- define "ropeway.claim" }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ index . 2 }}
  labels: {{- include "ropeway.labels" (slice . 0 2) | nindent 4 }}
spec:
  accessModes: [ReadWriteMany]
  {{- with index . 3 }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ last . | quote }}}
{{- end }}

{{- if .Values.cache.shared }}
  {{- $name := printf "%s-cache" (include "ropeway.name" .) }}
  {{- include "ropeway.claim" (list . "cache" $name .Values.cache.storageClass .Values.cache.size) }}
{{- end }}
{{- range include "ropeway.models" . | fromJsonArray }}
  {{- $disk := .Values.kvCache.disk }}
  {{- if and $disk.enabled (not $disk.existingClaim) }}
    {{- /* The file system needs room of its own. */}}
    {{- $size := printf "%dGi" (add $disk.sizeGiB (div $disk.sizeGiB 8) 1) }}
    {{- include "ropeway.claim" (list . "worker" (printf "%s-kv" (include "ropeway.workers" .)) $disk.storageClass $size) }}
  {{- end }}
{{- end }}
