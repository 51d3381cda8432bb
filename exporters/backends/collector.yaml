# A Collector in front of Jaeger and Prometheus. The Jaeger binary can run this file too.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:COLLECTOR_GRPC_PORT:-4317}
      http:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:COLLECTOR_HTTP_PORT:-4318}

exporters:
  otlphttp/jaeger:
    endpoint: http://${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_HTTP_PORT:-14318}
  # Not the `prometheus` exporter, which drops exponential histograms and all but a gauge's last point.
  otlphttp/prometheus:
    endpoint: http://${env:PROMETHEUS_HOST:-127.0.0.1}:${env:PROMETHEUS_PORT:-9090}/api/v1/otlp
    sending_queue:
      num_consumers: 1 # With more, requests overtake each other.

service:
  # No batch processor: otel-ml batches already, and one refused point loses its whole request.
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [otlphttp/jaeger]
    metrics:
      receivers: [otlp]
      exporters: [otlphttp/prometheus]
  telemetry:
    metrics:
      level: none
