{{/*
The models, as a JSON list. Each stands in for the root: it has the Release and the Chart, and the Values as they are for
that model. It also has its Key in `models`, which the top-level model lacks, its Component, and the Name that callers use.
*/}}
{{- define "ropeway.models" -}}
{{- $context := dict "Release" .Release "Chart" (dict "AppVersion" .Chart.AppVersion) }}
{{- /* --reuse-values leaves out the values that an older chart did not have. */}}
{{- $values := mergeOverwrite (dict "lora" dict "kvCache" (dict "disk" dict)) (omit .Values "models" | deepCopy) }}
{{- $models := list }}
{{- if $values.model }}
  {{- $name := get $values.router.flags "served-model-name" | default $values.model | toString }}
  {{- $models = list (merge (dict "Values" $values "Key" "" "Component" "worker" "Name" $name) $context) }}
{{- end }}
{{- range $key, $own := .Values.models }}
  {{- if ($own | default dict).model }}
    {{- /* What describes the top-level model is no default for another. */}}
    {{- $merged := set (deepCopy $values) "revision" "" }}
    {{- $_ := set $merged "lora" dict }}
    {{- $_ := unset $merged.worker.flags "draft-model" }}
    {{- range list "chat-template" "tool-format" }}{{ $_ := unset $merged.router.flags . }}{{ end }}
    {{- $_ := set $merged.router.flags "served-model-name" $key }}
    {{- $merged = mergeOverwrite $merged (deepCopy $own) }}
    {{- $name := get $merged.router.flags "served-model-name" | default $merged.model | toString }}
    {{- $model := dict "Values" $merged "Key" $key "Component" (printf "worker-%s" $key) "Name" $name }}
    {{- $models = append $models (merge $model $context) }}
  {{- end }}
{{- end }}
{{- toJson $models }}
{{- end }}

{{/* Each Deployment, as a JSON list: its name, the root or its model, and its role. */}}
{{- define "ropeway.deployments" -}}
{{- $root := dict "Values" .Values "Release" .Release "Chart" (dict "AppVersion" .Chart.AppVersion) }}
{{- $all := list (dict "name" (printf "%s-router" (include "ropeway.name" .)) "of" $root "role" "router") }}
{{- range include "ropeway.models" . | fromJsonArray }}
  {{- $all = append $all (dict "name" (include "ropeway.workers" .) "of" . "role" "worker") }}
{{- end }}
{{- toJson $all }}
{{- end }}

{{/* Takes the name of a router's flag. Not empty unless each model has a value of its own. */}}
{{- define "ropeway.isForWholeRouter" -}}
{{ regexFind "^(no-)?(allow-|config|log-|otlp-|router-processes|usage-log)" . }}
{{- end }}

{{/* The rest take a model. This names its workers' Deployment, and all that goes with it. */}}
{{- define "ropeway.workers" -}}
{{ include "ropeway.name" . }}-{{ .Component }}
{{- end }}

{{/* The final dot keeps the search path out of it, so no other name can answer while no worker is ready. */}}
{{- define "ropeway.workerAddress" -}}
{{ include "ropeway.workers" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}.:50061
{{- end }}

{{/* The label by which an autoscaler finds its model's series. Kubernetes allows no model's name in a selector. */}}
{{- define "ropeway.fleet" -}}
{{ include (.Key | empty | ternary "ropeway.name" "ropeway.workers") . }}
{{- end }}

{{- define "ropeway.adapters" -}}
{{ include "ropeway.name" . }}-lora{{ with .Key }}-{{ . }}{{ end }}
{{- end }}

{{/* How many pods a rollout may add. With every GPU taken none could start, but a lone worker must not go first. */}}
{{- define "ropeway.maxSurge" -}}
{{- $worker := .Values.worker }}
{{- $fewest := .Values.autoscaling.enabled | ternary .Values.autoscaling.minReplicas $worker.replicas }}
{{- if has (toString $worker.maxSurge) (list "auto" "<nil>") }}
  {{- and (eq $worker.device "cuda") (gt (int $fewest) 1) | ternary 0 1 }}
{{- else }}
  {{- toJson $worker.maxSurge }}
{{- end }}
{{- end }}

{{/* The model's table in the routers' config file. TOML reads JSON's strings, numbers and booleans. */}}
{{- define "ropeway.table" -}}
[[models]]
model = {{ toJson .Values.model }}
worker-address = {{ include "ropeway.workerAddress" . | toJson }}
{{- range $flag, $value := set (deepCopy .Values.router.flags) "revision" (.Values.revision | default "") }}
{{- if and (toString $value) (not (include "ropeway.isForWholeRouter" $flag)) }}
{{ $flag }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}
