{{- $name := include "ropeway.name" . }}
{{- $role := list . "router" }}
{{- $router := .Values.router }}
{{- $secrets := .Values.secrets -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
  labels: {{- include "ropeway.labels" $role | nindent 4 }}
spec:
  replicas: {{ int $router.replicas }}
  # A router is ready only once a worker is.
  progressDeadlineSeconds: {{ add $router.startupSeconds .Values.worker.startupSeconds 600 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "ropeway.selector" $role | nindent 6 }}
  template:
    metadata: {{- include "ropeway.podMetadata" $role | nindent 6 }}
    spec:
      {{- include "ropeway.pod" $role | nindent 6 }}
      tolerations: {{ toJson $router.tolerations }}
      containers:
        - {{- include "ropeway.container" $role | nindent 10 }}
          args:
            - router
            - {{ quote .Values.model }}
            # The final dot keeps the search path out of it, so no other name can answer while no worker is ready.
            - --worker-address={{ $name }}-worker.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}.:50061
            - {{ printf "--host=%s" (include "ropeway.host" .) | quote }}
            - --port=50051
            - --http-port=8000
            - --metrics-port=9090
            - --drain-delay={{ int $router.drainDelaySeconds }}
            - --drain-timeout={{ int $router.drainTimeoutSeconds }}
            - --tenants=/etc/ropeway/tenants/tenants.toml
            {{- if $secrets.tls }}
            - --tls-cert=/etc/ropeway/tls/tls.crt
            - --tls-key=/etc/ropeway/tls/tls.key
            {{- end }}
            {{- if $secrets.clientCA }}
            - --tls-client-ca=/etc/ropeway/client-ca/ca.crt
            {{- end }}
            {{- if $secrets.apiKeys }}
            - --api-keys=/etc/ropeway/api-keys/api-keys.toml
            {{- end }}
            {{- if $secrets.curve }}
            - --curve-keys=/etc/ropeway/curve/router.toml
            {{- end }}
            {{- if not (include "ropeway.guarded" .) }}
            - --insecure
            {{- end }}
            {{- include "ropeway.flags" $role | trim | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          {{- include "ropeway.probes" (list . "router" "/healthz" (ternary "HTTP" "HTTPS" (empty $secrets.tls))) | nindent 10 }}
          resources: {{- toYaml $router.resources | nindent 12 }}
          volumeMounts:
            {{- include "ropeway.mounts" $role | nindent 12 }}
            - {name: tenants, mountPath: /etc/ropeway/tenants, readOnly: true}
            {{- range $volume, $secret := dict "tls" $secrets.tls "client-ca" $secrets.clientCA "api-keys" $secrets.apiKeys }}
            {{- if $secret }}
            - {name: {{ $volume }}, mountPath: /etc/ropeway/{{ $volume }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        {{- include "ropeway.volumes" $role | nindent 8 }}
        - name: tenants
          configMap: {name: {{ $name }}-tenants}
        {{- with $secrets.tls }}
        {{- include "ropeway.secretVolume" (list "tls" . "tls.crt" "tls.key") | nindent 8 }}
        {{- end }}
        {{- with $secrets.clientCA }}
        {{- include "ropeway.secretVolume" (list "client-ca" . "ca.crt") | nindent 8 }}
        {{- end }}
        {{- with $secrets.apiKeys }}
        {{- include "ropeway.secretVolume" (list "api-keys" . "api-keys.toml") | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-tenants
  labels: {{- include "ropeway.labels" $role | nindent 4 }}
data:
  tenants.toml: {{ toJson .Values.tenants }}
