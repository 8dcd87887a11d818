{{- $name := include "ropeway.name" . }}
{{- $role := list . "router" }}
{{- $router := .Values.router }}
{{- $secrets := .Values.secrets }}
{{- $models := include "ropeway.models" . | fromJsonArray }}
{{- if not $models }}{{ fail "there is no model to serve: set model, or add one to models" }}{{ end }}
{{- $several := gt (len $models) 1 }}
{{- $age := int $router.maxConnectionAgeSeconds }}
{{- /* gRPC adds up to a tenth to a connection's age. */}}
{{- $delay := add $router.drainDelaySeconds $age (div (add $age 9) 10) }}
{{- $metadata := include "ropeway.podMetadata" $role | fromYaml }}
{{- $slowestStart := 0 }}
{{- $tables := list }}
{{- range $models }}
  {{- $slowestStart = max $slowestStart .Values.worker.startupSeconds }}
  {{- $tables = append $tables (include "ropeway.table" .) }}
{{- end }}
{{- /* One model's flags are all arguments. With several, only those for the whole router are. */}}
{{- $withFlags := first $models }}
{{- if $several }}
  {{- $flags := dict }}
  {{- range $flag, $value := $router.flags }}
    {{- if include "ropeway.isForWholeRouter" $flag }}{{ $_ := set $flags $flag $value }}{{ end }}
  {{- end }}
  {{- $withFlags = dict "Values" (dict "flags" .Values.flags "router" (dict "flags" $flags)) }}
  {{- /* The file is part of the pod, so a change starts a rollout, and an old pod that restarts keeps its own. */}}
  {{- $metadata = mergeOverwrite $metadata (dict "annotations" (dict "ropeway/models" (join "\n\n" $tables))) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
  labels: {{- include "ropeway.labels" $role | nindent 4 }}
spec:
  replicas: {{ int $router.replicas }}
  # A router is ready only once a worker is.
  progressDeadlineSeconds: {{ add $router.startupSeconds $router.drainTimeoutSeconds $slowestStart 600 }}
  strategy:
    # All at once, so that an old model's tokenizer and template are soon out of use.
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "ropeway.selector" $role | nindent 6 }}
  template:
    metadata: {{- toYaml $metadata | nindent 6 }}
    spec:
      {{- include "ropeway.pod" $role | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $delay $router.drainTimeoutSeconds 10 }}
      tolerations: {{ toJson $router.tolerations }}
      containers:
        - {{- include "ropeway.container" $role | nindent 10 }}
          args:
            - router
            {{- if $several }}
            - --config=/etc/ropeway/models/models.toml
            {{- else }}
            - {{ quote (first $models).Values.model }}
            - --worker-address={{ include "ropeway.workerAddress" (first $models) }}
            {{- end }}
            - {{ printf "--host=%s" (include "ropeway.host" .) | quote }}
            - --port=50051
            - --http-port=8000
            - --metrics-port=9090
            - --drain-delay={{ $delay }}
            {{- if $age }}
            - --max-connection-age={{ $age }}
            {{- end }}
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
            {{- include "ropeway.flags" (list $withFlags "router") | trim | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          {{- include "ropeway.probes" (list . "router" "/healthz" (ternary "HTTP" "HTTPS" (empty $secrets.tls))) | nindent 10 }}
          resources: {{- toYaml $router.resources | nindent 12 }}
          volumeMounts:
            {{- include "ropeway.mounts" $role | nindent 12 }}
            - {name: tenants, mountPath: /etc/ropeway/tenants, readOnly: true}
            {{- if $several }}
            - {name: models, mountPath: /etc/ropeway/models, readOnly: true}
            {{- end }}
            {{- range $volume, $secret := dict "tls" $secrets.tls "client-ca" $secrets.clientCA "api-keys" $secrets.apiKeys }}
            {{- if $secret }}
            - {name: {{ $volume }}, mountPath: /etc/ropeway/{{ $volume }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        {{- include "ropeway.volumes" $role | nindent 8 }}
        - name: tenants
          configMap: {name: {{ $name }}-tenants}
        {{- if $several }}
        - name: models
          downwardAPI:
            items:
              - {path: models.toml, fieldRef: {fieldPath: "metadata.annotations['ropeway/models']"}}
        {{- end }}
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
