apiVersion: 1
providers:
  - name: otel-ml
    type: file
    options:
      path: /etc/otel-ml
