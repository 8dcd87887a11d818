{{- $name := include "ropeway.name" . }}
{{- $service := .Values.router.service -}}
# For clients. The metrics port is left out, since it needs no key and names the tenants.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "ropeway.labels" (list . "front") | nindent 4 }}
  annotations: {{ toJson $service.annotations }}
spec:
  type: {{ $service.type }}
  selector: {{- include "ropeway.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: grpc, port: {{ int $service.port }}, targetPort: grpc}
    {{- with $service.httpPort }}
    - {name: openai, port: {{ int . }}, targetPort: http}
    {{- end }}
{{- range include "ropeway.deployments" . | fromJsonArray }}
---
# Resolves to every ready {{ .role }}.
apiVersion: v1
kind: Service
metadata:
  name: {{ .name }}
  labels: {{- include "ropeway.labels" (list .of .role) | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "ropeway.selector" (list .of .role) | nindent 4 }}
  ports:
    {{- if eq .role "router" }}
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9090, targetPort: metrics}
    {{- else }}
    - {name: link, port: 50061, targetPort: link}
    {{- end }}
    - {name: http, port: 8000, targetPort: http}
{{- end }}
