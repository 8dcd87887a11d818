{{- $name := include "ropeway.name" . }}
{{- $monitoring := .Values.monitoring }}
{{- $models := include "ropeway.models" . | fromJsonArray }}
{{- $ours := include "ropeway.labels" (list . "monitoring") | fromYaml }}
{{- $labels := merge (dict) $ours $monitoring.labels }}
{{- if $monitoring.serviceMonitor.enabled }}
{{- range include "ropeway.deployments" . | fromJsonArray }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "ropeway.selector" (list .of .role) | nindent 6 }}
  endpoints:
    - port: {{ eq .role "router" | ternary "metrics" "http" }}
      interval: {{ $monitoring.serviceMonitor.interval }}
      # An autoscaler tells releases and their models apart by the label fleet.
      {{- if and (eq .role "router") (rest $models) }}
      relabelings:
        - {action: replace, targetLabel: fleet, replacement: {{ $name }}}
      metricRelabelings:
        {{- range $models }}
        - action: replace
          sourceLabels: [model]
          regex: {{ regexQuoteMeta .Name | quote }}
          targetLabel: fleet
          replacement: {{ include "ropeway.fleet" . }}
        {{- end }}
      {{- else }}
      {{- $model := eq .role "router" | ternary (first $models) .of }}
      relabelings:
        - {action: replace, targetLabel: fleet, replacement: {{ include "ropeway.fleet" $model }}}
      # Only a router with several models names them itself.
      metricRelabelings:
        - {action: replace, targetLabel: model, replacement: {{ replace "$" "$$" $model.Name | quote }}}
      {{- end }}
      {{- if and (eq .role "router") $.Values.secrets.tls }}
      scheme: https
      tlsConfig:
        {{- with $monitoring.serviceMonitor.tlsConfig }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        serverName: {{ $name }}.{{ $.Release.Namespace }}.svc
        ca:
          secret: {name: {{ quote $.Values.secrets.tls }}, key: ca.crt}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
{{- if $monitoring.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge (dict) $ours $monitoring.dashboard.labels | toYaml | nindent 4 }}
data:
  ropeway.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
