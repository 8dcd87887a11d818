{{/* What the pods of routers and workers have in common. Each takes a list: the root or a model, and the role. */}}

{{- define "ropeway.podMetadata" -}}
{{- $own := get (first .).Values (last .) -}}
labels:
  {{- merge (include "ropeway.labels" . | fromYaml) $own.podLabels | toYaml | nindent 2 }}
{{- with $own.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "ropeway.pod" -}}
{{- $values := (first .).Values }}
{{- $own := get $values (last .) -}}
# Or a Service named ropeway would set ROPEWAY_PORT, which is --port.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  {{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
  {{- mergeOverwrite $restricted $values.podSecurityContext | toYaml | nindent 2 }}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "ropeway.selector" . | nindent 8 }}
{{- with $values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick $own "nodeSelector" "affinity" "priorityClassName" "runtimeClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "ropeway.container" -}}
{{- $root := first . }}
{{- $image := $root.Values.image -}}
name: {{ last . }}
image: {{ printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
# A start that fails says why in its last line.
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- $env := dict }}
{{- with $root.Values.secrets.hfToken }}
  {{- $env = dict "HF_TOKEN" (dict "name" "HF_TOKEN" "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "token"))) }}
{{- end }}
{{- $given := concat (values $env) $root.Values.env (get $root.Values (last .)).env }}
{{- range $given }}{{ $_ := set $env .name . }}{{ end }}
env:
  {{- /* The last of each name, in the order given, since $(NAME) sees only those before it. */}}
  {{- range $given }}
  {{- with get $env .name }}
  - {{ toJson . }}
  {{- end }}
  {{- $_ := unset $env .name }}
  {{- else }} []
  {{- end }}
{{- end }}

{{/* Helm reads every number as a float, and would print 1000000 as 1e+06. toJson does not. */}}
{{- define "ropeway.flags" -}}
{{- $values := (first .).Values }}
{{- with $values.revision }}
- {{ printf "--revision=%s" . | quote }}
{{- end }}
{{- /* No request is longer than the routers' context, so a worker need not hold the rotary table past it. */}}
{{- $context := pick $values.router.flags "max-context-tokens" }}
{{- range $flag, $value := mergeOverwrite (deepCopy $values.flags) $context (get $values (last .)).flags }}
{{- if kindIs "bool" $value }}
- --{{ if $value }}{{ $flag }}{{ else if hasPrefix "no-" $flag }}{{ trimPrefix "no-" $flag }}{{ else }}no-{{ $flag }}{{ end }}
{{- else if toString $value }}
- {{ printf "--%s=%s" $flag (ternary (toString $value) (toJson $value) (kindIs "string" $value)) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* Over HTTP, because a gRPC probe cannot speak TLS. This also takes the start-up probe's path, and the scheme. */}}
{{- define "ropeway.probes" -}}
{{- $own := get (first .).Values (index . 1) }}
{{- $scheme := last . -}}
startupProbe:
  httpGet: {path: {{ index . 2 }}, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div (add1 $own.startupSeconds) 2 }}
readinessProbe:
  httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 2
livenessProbe:
  httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
{{- end }}

{{/* Each role gets only its own CURVE file. */}}
{{- define "ropeway.volumes" -}}
{{- $root := first . }}
{{- $cache := $root.Values.cache -}}
- name: tmp
  emptyDir: {sizeLimit: 1Gi}
- name: cache
  {{- if or $cache.shared $cache.existingClaim }}
  persistentVolumeClaim:
    claimName: {{ $cache.existingClaim | default (printf "%s-cache" (include "ropeway.name" $root)) | quote }}
  {{- else }}
  emptyDir: {sizeLimit: {{ quote $cache.size }}}
  {{- end }}
{{- with $root.Values.secrets.curve }}
{{ include "ropeway.secretVolume" (list "curve" . (printf "%s.toml" (last $))) }}
{{- end }}
{{- end }}

{{/* Never by subPath: the kubelet does not update such a file, so nothing would reload. */}}
{{- define "ropeway.mounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: cache, mountPath: /cache}
{{- if (first .).Values.secrets.curve }}
- {name: curve, mountPath: /etc/ropeway/curve, readOnly: true}
{{- end }}
{{- end }}

{{/* Takes a list: the volume's name, the Secret's name, and its keys. A missing key then shows in the pod's events. */}}
{{- define "ropeway.secretVolume" -}}
- name: {{ first . }}
  secret:
    secretName: {{ index . 1 | quote }}
    defaultMode: 288 # 0440
    items:
      {{- range slice . 2 }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
{{- end }}
