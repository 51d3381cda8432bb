# Jaeger, with its traces in memory.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:JAEGER_GRPC_PORT:-14317}
      http:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:JAEGER_HTTP_PORT:-14318}

exporters:
  jaeger_storage_exporter:
    trace_storage: steps

extensions:
  jaeger_storage:
    backends:
      steps:
        memory:
          max_traces: 100000
  jaeger_query:
    enable_tracing: false
    storage:
      traces: steps
    http:
      endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:JAEGER_QUERY_PORT:-16686}
    grpc:
      endpoint: 127.0.0.1:${env:JAEGER_QUERY_GRPC_PORT:-16685}
  # Where Jaeger is built from source, a separate program serves the web pages, and reads through this.
  remote_storage:
    storage: steps
    endpoint: 127.0.0.1:${env:JAEGER_STORAGE_PORT:-17271}

service:
  extensions: [jaeger_storage, jaeger_query, remote_storage]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none
