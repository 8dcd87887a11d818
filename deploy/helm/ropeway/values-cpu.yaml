# For a cluster with no GPU. A worker takes its threads and the size of its KV cache from its limits.
worker:
  device: cpu
  startupSeconds: 900
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {cpu: 2, memory: 4Gi}

router:
  resources:
    requests: {cpu: 250m, memory: 512Mi}

cache:
  size: 10Gi
