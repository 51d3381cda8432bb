# A Collector for a job of many ranks: see docs/scale.md. Each rank must keep to one Collector.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:COLLECTOR_GRPC_PORT:-4317}
      http:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:COLLECTOR_HTTP_PORT:-4318}

processors:
  # Past the limit it refuses, and the ranks keep their requests and try again.
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:COLLECTOR_MEMORY_MIB:-2048}
  # Every rank has series for each of its shards. The first rank's stay, and the run folder has them all.
  filter/shards:
    error_mode: ignore
    metrics:
      datapoint:
        - attributes["ml.tensor.part"] != nil and attributes["ml.tensor.part"] != "magnitude" and attributes["ml.rank"] != 0

exporters:
  otlphttp/jaeger:
    endpoint: http://${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_HTTP_PORT:-14318}
    sending_queue:
      queue_size: 16384 # In requests. All ranks send at about the same moment.
  otlphttp/prometheus:
    endpoint: http://${env:PROMETHEUS_HOST:-127.0.0.1}:${env:PROMETHEUS_PORT:-9090}/api/v1/otlp
    sending_queue:
      queue_size: 16384
      num_consumers: 1 # With more, requests overtake each other.

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlphttp/jaeger]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, filter/shards]
      exporters: [otlphttp/prometheus]
  telemetry:
    metrics:
      level: none
