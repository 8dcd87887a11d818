# docs/kubernetes.md is the guide to these values.

# A hub id, or a folder under /cache on a claim. Make it empty to serve only those in models.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# A hub model's branch, tag or whole commit hash; main, if empty. Only a hash keeps later pods on the same files.
revision: ""

# More models behind the same routers, each with its own workers. Callers ask for one by its key. Such as:
#   sql: {model: example/sql, worker: {replicas: 1}}
# Each may set model, revision, lora, router.flags, worker, kvCache, autoscaling, disruptionBudget and networkPolicy,
# and takes the rest from the top level, except revision, lora and the flags chat-template, tool-format and draft-model.
# An empty flag is left out, and so is an empty model.
models: {}

image:
  repository: "" # Required: where you pushed the image of deploy/Dockerfile.
  tag: "" # The chart's appVersion, if empty.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names.

# Names of Secrets that you make, and the keys that each must hold.
secrets:
  tls: "" # tls.crt, tls.key
  apiKeys: "" # api-keys.toml
  clientCA: "" # ca.crt
  curve: "" # router.toml, worker.toml
  hfToken: "" # token

# Allows a fleet that lacks TLS, authentication or CURVE.
insecure: false

# The text of a tenants file. Routers take up a change with no restart.
tenants: ""

# LoRA adapters. Changing enabled restarts the workers, and changing adapters does not, even from or to none.
lora:
  enabled: false
  adapters: {} # For each name, a hub id or a folder under /cache on a claim. Such as sql: example/sql-lora

# Flags and environment variables for both roles. A role's own outrank them.
flags: {} # Such as log-level: debug
env: []

router:
  replicas: 2
  drainDelaySeconds: 10 # Above the time that your proxies take to drop an endpoint.
  # gRPC callers connect anew this often, and a router that stops waits for that, so that none stays with it. 0 is never.
  maxConnectionAgeSeconds: 30
  drainTimeoutSeconds: 3600 # Above the longest answer. An old pod of either role stays until its last one ends.
  startupSeconds: 300
  flags: {} # Such as max-queued-requests: 4096. Workers get max-context-tokens too.
  env: []
  resources:
    requests: {cpu: 1, memory: 1Gi}
    limits: {memory: 4Gi} # Images may take 3 GiB of it.
  service:
    type: ClusterIP
    port: 50051
    # Set it, to 8000 say, to give clients OpenAI's API.
    httpPort: 0
    annotations: {}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

worker:
  device: cuda # Or cpu.
  gpuResource: nvidia.com/gpu
  tensorParallelSize: 1 # The ranks that share each worker's model. With cuda, a pod asks for this many of gpuResource.
  replicas: 2 # Unused with autoscaling.
  # The pods that a rollout may add, such as 1 or 100%. With 0, an old worker goes first, so no spare GPU is needed.
  maxSurge: auto # 0 for two or more workers on GPUs, and otherwise 1.
  drainTimeoutSeconds: 60 # After this, answers move to another worker, if one has the same fingerprint.
  startupSeconds: 1800 # To download, load and warm up.
  minReadySeconds: 35 # Above the time that DNS caches an answer: routers must find a new worker before the next one goes.
  flags: {} # Such as kv-dtype: fp8
  env: []
  resources: # For all of a worker's ranks together.
    requests: {cpu: 4, memory: 24Gi}
    limits: {memory: 48Gi}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""

# Where workers keep the blocks that leave their KV cache.
kvCache:
  hostGiB: auto # Part of worker.resources' memory. auto is up to a quarter of the limit on a GPU, and none on a CPU.
  disk: # A volume that a model's workers share. Blocks hold what users wrote.
    enabled: false
    sizeGiB: 100
    storageClass: "" # Of the ReadWriteMany claim that is made for each model.
    existingClaim: "" # Use this claim, with a folder for each model.

# /cache holds models and compiled kernels. By default each pod has its own, which goes when the pod does.
cache:
  size: 100Gi
  shared: false # Make one ReadWriteMany claim for all pods.
  storageClass: ""
  existingClaim: "" # Use this claim for all pods.

# Needs the ServiceMonitor, and prometheus-adapter with the rules in ../prometheus-adapter.yaml.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  waitingPerWorker: 8
  kvCacheUsage: 0.7
  seatUsage: 0.7
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 30
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]

disruptionBudget:
  enabled: true
  maxUnavailable: 1 # Of each role.

# Only routers may reach a worker's link. An empty list here admits nobody.
networkPolicy:
  enabled: true
  clients: # May reach the routers' gRPC port, and their HTTP port if router.service.httpPort is set.
    - namespaceSelector: {}
  scrapers: # May reach every pod's HTTP port, and the routers' metrics port.
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  labels: {} # On the ServiceMonitors and the PrometheusRule, for your Prometheus to select.
  serviceMonitor:
    enabled: false
    interval: 15s
    tlsConfig: {} # If empty, a router must show the name SERVICE.NAMESPACE.svc, signed by ca.crt in secrets.tls.
  prometheusRule:
    enabled: false
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

clusterDomain: cluster.local
ipv6: false # For a cluster whose pods' first address is IPv6.
serviceAccountName: ""
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
