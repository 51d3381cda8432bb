"""The formats of `otel-ml export`. Each `to_` module has `write(contents, target)`."""
