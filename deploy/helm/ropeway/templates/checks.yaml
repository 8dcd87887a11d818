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
{{- if and .Values.cache.shared .Values.cache.existingClaim }}
  {{- fail "cache.shared makes a claim, so it cannot be used with cache.existingClaim" }}
{{- end }}
{{- if gt (len (include "ropeway.name" .)) 56 }}
  {{- fail "the release's name is too long for its Services' names: use at most 48 characters" }}
{{- end }}
{{- range $flag := keys .Values.flags }}
  {{- include "ropeway.refuseOwnedFlag" $flag }}
  {{- if not (regexMatch "^(log-(format|level)|otlp-(endpoint|protocol)|(no-)?usage-log|priority-ageing|stall-timeout|max-context-tokens)$" $flag) }}
    {{- fail (printf "flags go to both roles, and only one has --%s: put it in router.flags or worker.flags" $flag) }}
  {{- end }}
{{- end }}
{{- if regexMatch "[:@][^/]*$" .Values.image.repository }}
  {{- fail "image.repository ends in a tag: put that in image.tag" }}
{{- end }}
{{- range $key, $own := .Values.models }}
  {{- range $flag, $_ := dig "router" "flags" dict ($own | default dict) }}
    {{- if include "ropeway.isForWholeRouter" $flag }}
      {{- fail (printf "models.%s: --%s is for all models, so put it in the top-level router.flags" $key $flag) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $names := dict }}
{{- range include "ropeway.models" . | fromJsonArray }}
  {{- $at := .Key | empty | ternary "" (printf "models.%s: " .Key) }}
  {{- if hasKey $names .Name }}
    {{- fail (printf "%sanother model has the name %s too: change served-model-name in router.flags" $at .Name) }}
  {{- end }}
  {{- $_ := set $names .Name true }}
  {{- if gt (len (include "ropeway.workers" .)) 63 }}
    {{- fail (printf "%sthe name %s is over 63 characters: use a shorter key" $at (include "ropeway.workers" .)) }}
  {{- end }}
  {{- if and .Values.revision (hasPrefix "/" .Values.model) }}
    {{- fail (print $at "revision is for a model on the hub, but model is a folder") }}
  {{- end }}
  {{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) }}
    {{- fail (print $at "autoscaling.minReplicas is above autoscaling.maxReplicas") }}
  {{- end }}
  {{- if and (compact (values (.Values.lora.adapters | default dict))) (not .Values.lora.enabled) }}
    {{- fail (print $at "lora.adapters needs lora.enabled=true") }}
  {{- end }}
  {{- range keys .Values.router.flags .Values.worker.flags }}{{ include "ropeway.refuseOwnedFlag" . }}{{ end }}

  {{- $worker := .Values.worker }}
  {{- $ranks := int ($worker.tensorParallelSize | default 1) }}
  {{- if and (eq $worker.device "cuda") (gt $ranks 1) }}
    {{- range $kind, $amounts := $worker.resources }}
      {{- if and (hasKey $amounts $worker.gpuResource) (ne (int (get $amounts $worker.gpuResource)) $ranks) }}
        {{- fail (printf "%sworker.tensorParallelSize is %d, but worker.resources.%s has %v of %s: take that out, and the chart asks for %d" $at $ranks $kind (get $amounts $worker.gpuResource) $worker.gpuResource $ranks) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- range concat .Values.env $worker.env }}
    {{- if eq .name "ROPEWAY_TENSOR_PARALLEL_SIZE" }}
      {{- fail "the chart must ask for the GPUs too: take ROPEWAY_TENSOR_PARALLEL_SIZE out of env, and use worker.tensorParallelSize" }}
    {{- end }}
  {{- end }}

  {{- /* A tier fills up and is never given back, so a node must set it aside. A pod with no request gets its limit. */}}
  {{- $tier := float64 .Values.kvCache.hostGiB }}
  {{- range $kind, $amounts := $worker.resources }}
    {{- if and $tier $amounts.memory (ge $tier (include "ropeway.gib" $amounts.memory | float64)) }}
      {{- fail (printf "%skvCache.hostGiB is %v, but worker.resources.%s.memory is %v: raise that to hold the worker too" $at $tier $kind $amounts.memory) }}
    {{- end }}
  {{- end }}
  {{- if and .Values.kvCache.disk.enabled (not .Values.kvCache.disk.sizeGiB) }}
    {{- fail (print $at "kvCache.disk.enabled needs kvCache.disk.sizeGiB") }}
  {{- end }}
{{- end }}

{{- define "ropeway.refuseOwnedFlag" }}
  {{- $owned := dict
    "host" "ipv6" "listen" "ipv6" "port" "router.service.port" "http-port" "the port named http"
    "metrics-port" "the port named metrics"
    "worker-address" "clusterDomain" "device" "worker.device" "tenants" "tenants" "insecure" "insecure"
    "tls-cert" "secrets.tls" "tls-key" "secrets.tls" "tls-client-ca" "secrets.clientCA"
    "api-keys" "secrets.apiKeys" "curve-keys" "secrets.curve" "revision" "revision"
    "tensor-parallel-size" "worker.tensorParallelSize" "lora-file" "lora.adapters"
    "kv-host-gib" "kvCache.hostGiB" "kv-disk" "kvCache.disk" "kv-disk-gib" "kvCache.disk.sizeGiB"
    "max-connection-age" "router.maxConnectionAgeSeconds"
    "drain-delay" "router.drainDelaySeconds" "drain-timeout" "a role's drainTimeoutSeconds" }}
  {{- if hasKey $owned . }}
    {{- fail (printf "the chart sets --%s itself: take it out of flags, and use %s" . (get $owned .)) }}
  {{- end }}
{{- end }}

{{- /* Takes one of Kubernetes' quantities of bytes, and gives it in GiB. */}}
{{- define "ropeway.gib" }}
  {{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 0x400 "Mi" 0x100000 "Gi" 0x40000000 "Ti" 0x10000000000 }}
  {{- $unit := regexFind "[A-Za-z]*$" (toString .) }}
  {{- divf (mulf (trimSuffix $unit (toString .)) (get $units $unit)) 0x40000000 }}
{{- end }}
