"""What `otel-ml compare` finds between two runs."""
