"""A serving program runs both as it stands and, given `--marked`, with its stages marked."""

import sys

marked = "--marked" in sys.argv


def component(stage):
    if not marked:
        return stage
    import otel_ml

    return otel_ml.component(stage)
