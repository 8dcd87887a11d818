{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $routers := list (dict "podSelector" (dict "matchLabels" (include "ropeway.selector" (list . "router") | fromYaml))) }}
{{- range $role, $callers := dict "router" (dict "grpc" $policy.clients "metrics" $policy.scrapers) "worker" (dict "link" $routers) }}
{{- $rules := list }}
{{- $http := $policy.scrapers }}
{{- if and (eq $role "router") $.Values.router.service.httpPort }}{{ $http = concat $http $policy.clients }}{{ end }}
{{- range $port, $peers := set $callers "http" $http }}
  {{- /* To Kubernetes, a rule with no peers admits everyone. */}}
  {{- if $peers }}{{ $rules = append $rules (dict "from" $peers "ports" (list (dict "port" $port))) }}{{ end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "ropeway.name" $ }}-{{ $role }}
  labels: {{- include "ropeway.labels" (list $ $role) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ropeway.selector" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress]
  ingress: {{- toYaml $rules | nindent 4 }}
{{- end }}
{{- end }}
