"""What `otel-ml show` prints."""
