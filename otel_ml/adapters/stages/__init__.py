"""What the adapters of pipelines share."""
