{{/* Always holds "ropeway", since Prometheus names a job after its Service and the alerts look for that word. */}}
{{- define "ropeway.name" -}}
{{ if not (contains "ropeway" .Release.Name) }}ropeway-{{ end }}{{ .Release.Name }}
{{- end }}

{{/*
These two take a list: the root or a model, and a component. Each model's workers are a component of their own, so adding a
model changes no selector, and no selector finds another model's pods.
*/}}
{{- define "ropeway.selector" -}}
app.kubernetes.io/name: ropeway
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ eq (last .) "worker" | ternary (first .).Component (last .) }}
{{- end }}

{{- define "ropeway.labels" -}}
{{ include "ropeway.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "ropeway.host" -}}
{{ ternary "::" "0.0.0.0" .Values.ipv6 }}
{{- end }}

{{/* Not empty if clients' calls are both encrypted and authenticated. */}}
{{- define "ropeway.guarded" -}}
{{ with .Values.secrets }}{{ and .tls (or .apiKeys .clientCA) }}{{ end }}
{{- end }}
