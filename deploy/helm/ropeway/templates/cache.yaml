{{- if .Values.cache.shared -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "ropeway.name" . }}-cache
  labels: {{- include "ropeway.labels" (list . "cache") | nindent 4 }}
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.cache.size }}}
{{- end }}
