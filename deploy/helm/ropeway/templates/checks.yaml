{{- /* Refusals that need more words than values.schema.json can give. This renders nothing. */ -}}
{{- $secrets := .Values.secrets }}
{{- if not .Values.image.repository }}
  {{- fail "set image.repository to where you pushed the image of deploy/Dockerfile" }}
{{- end }}
{{- if not (or .Values.insecure (include "ropeway.guarded" .)) }}
  {{- fail "clients need TLS and authentication: set secrets.tls, and secrets.apiKeys or secrets.clientCA; or set insecure=true" }}
{{- end }}
{{- if not (or .Values.insecure $secrets.curve) }}
  {{- fail "workers need CURVE: set secrets.curve to a Secret of the files from `ropeway curve-keys`; or set insecure=true" }}
{{- end }}
{{- if and $secrets.clientCA (not $secrets.tls) }}
  {{- fail "secrets.clientCA needs secrets.tls" }}
{{- end }}
{{- if and .Values.revision (hasPrefix "/" .Values.model) }}
  {{- fail "revision is for a model on the hub, but model is a folder" }}
{{- end }}
{{- if and .Values.cache.shared .Values.cache.existingClaim }}
  {{- fail "cache.shared makes a claim, so it cannot be used with cache.existingClaim" }}
{{- end }}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) }}
  {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- if gt (len (include "ropeway.name" .)) 56 }}
  {{- fail "the release's name is too long for its Services' names: use at most 48 characters" }}
{{- end }}
{{- $lora := .Values.lora | default dict }}
{{- if and (compact (values ($lora.adapters | default dict))) (not $lora.enabled) }}
  {{- fail "lora.adapters needs lora.enabled=true" }}
{{- end }}

{{- $worker := .Values.worker }}
{{- $ranks := int ($worker.tensorParallelSize | default 1) }}
{{- if and (eq $worker.device "cuda") (gt $ranks 1) }}
  {{- range $kind, $amounts := $worker.resources }}
    {{- if and (hasKey $amounts $worker.gpuResource) (ne (int (get $amounts $worker.gpuResource)) $ranks) }}
      {{- fail (printf "worker.tensorParallelSize is %d, but worker.resources.%s has %v of %s: take that out, and the chart asks for %d" $ranks $kind (get $amounts $worker.gpuResource) $worker.gpuResource $ranks) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range concat .Values.env $worker.env }}
  {{- if eq .name "ROPEWAY_TENSOR_PARALLEL_SIZE" }}
    {{- fail "the chart must ask for the GPUs too: take ROPEWAY_TENSOR_PARALLEL_SIZE out of env, and use worker.tensorParallelSize" }}
  {{- end }}
{{- end }}

{{- $owned := dict
  "host" "ipv6" "listen" "ipv6" "port" "router.service.port" "http-port" "the port named http"
  "metrics-port" "the port named metrics"
  "worker-address" "clusterDomain" "device" "worker.device" "tenants" "tenants" "insecure" "insecure"
  "tls-cert" "secrets.tls" "tls-key" "secrets.tls" "tls-client-ca" "secrets.clientCA"
  "api-keys" "secrets.apiKeys" "curve-keys" "secrets.curve" "revision" "revision"
  "tensor-parallel-size" "worker.tensorParallelSize" "lora-file" "lora.adapters"
  "drain-delay" "router.drainDelaySeconds" "drain-timeout" "a role's drainTimeoutSeconds" }}
{{- range $flag := keys .Values.flags .Values.router.flags .Values.worker.flags }}
  {{- with get $owned $flag }}
    {{- fail (printf "the chart sets --%s itself: take it out of flags, and use %s" $flag .) }}
  {{- end }}
{{- end }}
{{- range $flag := keys .Values.flags }}
  {{- if not (regexMatch "^(log-(format|level)|otlp-(endpoint|protocol)|(no-)?usage-log|priority-ageing|stall-timeout|max-context-tokens)$" $flag) }}
    {{- fail (printf "flags go to both roles, and only one has --%s: put it in router.flags or worker.flags" $flag) }}
  {{- end }}
{{- end }}
{{- if regexMatch "[:@][^/]*$" .Values.image.repository }}
  {{- fail "image.repository ends in a tag: put that in image.tag" }}
{{- end }}
