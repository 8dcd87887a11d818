# ropeway on one machine's CPU, with Prometheus and Grafana: docker compose -f deploy/compose.yaml up --build
# Nothing here is encrypted or authenticated, so every port is published on loopback only.
name: ropeway

services:
  ropeway:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        TORCH_INDEX_URL: https://download.pytorch.org/whl/cpu
    command: [serve, --host=0.0.0.0, --insecure, --allow-host=ropeway] # Prometheus calls it by that name.
    environment: [ROPEWAY_MODEL, HF_TOKEN] # Passed on from your shell, if set.
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
    volumes: ["cache:/cache"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    stop_grace_period: 35s # Above --drain-timeout.
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import *; build_opener(ProxyHandler({})).open('http://127.0.0.1:8000/readyz')"]
      interval: 5s
      timeout: 5s
      start_period: 30m

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    configs:
      - {source: prometheus, target: /etc/prometheus/prometheus.yml}
      - {source: alerts, target: /etc/prometheus/alerts.yaml}

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/ropeway.json
    ports: ["127.0.0.1:3000:3000"]
    configs:
      - {source: datasource, target: /etc/grafana/provisioning/datasources/prometheus.yaml}
      - {source: dashboard, target: /etc/grafana/ropeway.json}

volumes:
  cache:

configs:
  alerts: {file: helm/ropeway/files/alerts.yaml}
  dashboard: {file: helm/ropeway/files/dashboard.json}
  prometheus:
    content: |
      global: {scrape_interval: 5s, evaluation_interval: 15s}
      rule_files: [alerts.yaml]
      scrape_configs:
        - job_name: ropeway
          static_configs: [{targets: ["ropeway:8000"]}]
  datasource:
    content: |
      apiVersion: 1
      datasources:
        - {name: Prometheus, type: prometheus, access: proxy, url: "http://prometheus:9090", isDefault: true}
