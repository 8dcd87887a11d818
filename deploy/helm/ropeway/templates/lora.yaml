{{- range include "ropeway.models" . | fromJsonArray }}
{{- $lora := .Values.lora }}
{{- if $lora.enabled }}
{{- $text := "" }}
{{- range $name, $source := $lora.adapters }}
  {{- /* An empty value removes an adapter, since --reuse-values ignores a null. TOML reads JSON's strings. */}}
  {{- if $source }}{{ $text = printf "%s%s = %s\n" $text (toJson $name) (toJson $source) }}{{ end }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ropeway.adapters" . }}
  labels: {{- include "ropeway.labels" (list . "worker") | nindent 4 }}
data:
  adapters.toml: {{ toJson $text }}
{{- end }}
{{- end }}
