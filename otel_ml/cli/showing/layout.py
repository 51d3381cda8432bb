from otel_ml.cli.layout import *  # noqa: F403
