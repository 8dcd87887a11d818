# A worker on each GPU: docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  ropeway:
    build:
      args:
        TORCH_INDEX_URL: ""
    shm_size: 8gb  # With --tensor-parallel-size, NCCL needs more than Docker's 64 MiB. Only what it uses is taken.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
