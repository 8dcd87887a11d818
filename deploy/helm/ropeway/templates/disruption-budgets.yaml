{{- range include "ropeway.deployments" . | fromJsonArray }}
{{- if .of.Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
  labels: {{- include "ropeway.labels" (list .of .role) | nindent 4 }}
spec:
  maxUnavailable: {{ toJson .of.Values.disruptionBudget.maxUnavailable }}
  # Or a pod that cannot start would hold up its node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "ropeway.selector" (list .of .role) | nindent 6 }}
{{- end }}
{{- end }}
