{{- if .Values.disruptionBudget.enabled }}
{{- range $role := list "router" "worker" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "ropeway.name" $ }}-{{ $role }}
  labels: {{- include "ropeway.labels" (list $ $role) | nindent 4 }}
spec:
  maxUnavailable: {{ toJson $.Values.disruptionBudget.maxUnavailable }}
  # Or a pod that cannot start would hold up its node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "ropeway.selector" (list $ $role) | nindent 6 }}
{{- end }}
{{- end }}
