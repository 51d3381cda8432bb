# Start Prometheus 3 with --web.enable-otlp-receiver --enable-feature=exemplar-storage.
global:
  evaluation_interval: 15s

rule_files: [alerts.yml]

otlp:
  promote_resource_attributes: [ml.run.id, ml.rank]

storage:
  tsdb:
    # A live run needs none. This lets `otel-ml replay` send one that is older than the server's last hour.
    out_of_order_time_window: 7d
