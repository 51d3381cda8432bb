# docker compose up. Ports are published on loopback only, since nothing here asks for a password.
name: otel-ml

services:
  collector:
    image: otel/opentelemetry-collector:0.139.0
    command: [--config=/etc/otel-ml/collector.yaml]
    environment: {LISTEN_HOST: 0.0.0.0, JAEGER_HOST: jaeger, PROMETHEUS_HOST: prometheus}
    volumes: [./collector.yaml:/etc/otel-ml/collector.yaml:ro]
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    depends_on: [jaeger, prometheus]

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config=/etc/otel-ml/jaeger.yaml]
    environment: {LISTEN_HOST: 0.0.0.0}
    volumes: [./jaeger.yaml:/etc/otel-ml/jaeger.yaml:ro]
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    image: prom/prometheus:v3.16.0
    command:
      - --config.file=/etc/otel-ml/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
      - --enable-feature=exemplar-storage
    volumes:
      - ./prometheus.yml:/etc/otel-ml/prometheus.yml:ro
      - ./alerts.yml:/etc/otel-ml/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/otel-ml/dashboard.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/otel-ml.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/otel-ml.yaml:ro
      - ./grafana/dashboard.json:/etc/otel-ml/dashboard.json:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [jaeger, prometheus]
