"""What was recorded of a pipeline's stages."""

from collections import Counter

import otel_ml


def rows(mode):
    for name, figures in otel_ml.stats().items():
        yield from ((name, part) for part in figures.get("parts", [figures]) if part["mode"] == mode)


def counts(mode="predict", of="count"):
    return dict(sum((Counter({name: row[of]}) for name, row in rows(mode)), Counter()))


def seconds(name, mode="predict"):
    return dict(rows(mode))[name]["duration"]["sum"]


def parents(recorded):
    """How often each span had each parent, by their names."""
    names = {span["spanId"]: span["name"] for span in recorded.spans}
    return Counter((span["name"], names.get(span.get("parentSpanId"))) for span in recorded.spans)


def histogram(recorded, metric="ml.component.duration", mode="predict"):
    """The last point of each component."""
    return {each["ml.component.name"]: each for each in recorded.points(metric) if each["ml.mode"] == mode}


def attributes(*owners):
    return [dict(vars(owner)) for owner in owners]
