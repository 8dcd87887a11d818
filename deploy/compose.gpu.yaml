# A worker on each GPU: docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  ropeway:
    build:
      args:
        TORCH_INDEX_URL: ""
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
