{{- $routers := list (dict "podSelector" (dict "matchLabels" (include "ropeway.selector" (list . "router") | fromYaml))) }}
{{- range include "ropeway.deployments" . | fromJsonArray }}
{{- $policy := .of.Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $callers := dict "link" $routers "http" $policy.scrapers }}
{{- if eq .role "router" }}
  {{- $http := concat $policy.scrapers ($.Values.router.service.httpPort | empty | ternary list $policy.clients) }}
  {{- $callers = dict "grpc" $policy.clients "metrics" $policy.scrapers "http" $http }}
{{- end }}
{{- $rules := list }}
{{- range $port, $peers := $callers }}
  {{- /* To Kubernetes, a rule with no peers admits everyone. */}}
  {{- if $peers }}{{ $rules = append $rules (dict "from" $peers "ports" (list (dict "port" $port))) }}{{ end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .name }}
  labels: {{- include "ropeway.labels" (list .of .role) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ropeway.selector" (list .of .role) | nindent 6 }}
  policyTypes: [Ingress]
  ingress: {{- toYaml $rules | nindent 4 }}
{{- end }}
{{- end }}
