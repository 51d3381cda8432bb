"""Points as Prometheus's text, under the names that its OTLP receiver gives them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from otel_ml.telemetry.aggregation import quantiles
from otel_ml.telemetry.views import Stream

QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)

_UNITS = {"s": "seconds", "By": "bytes", "W": "watts"}


def prometheus_name(stream: Stream) -> str:
    words = re.findall(r"[A-Za-z0-9:]+", stream.name)
    unit = "ratio" if stream.unit == "1" and stream.form == "last" else _UNITS.get(stream.unit)
    if unit and unit not in words:
        words.append(unit)
    if stream.form == "sum" and stream.monotonic:
        words = [word for word in words if word != "total"] + ["total"]
    return "_".join(words)


def render(resource: Mapping[str, Any], points: Iterable[tuple[Stream, Any]], *, open_metrics: bool) -> str:
    """Only OpenMetrics can carry exemplars."""
    families: dict[str, tuple[Stream, dict[str, Any]]] = {}
    for stream, point in points:
        first, series = families.setdefault(prometheus_name(stream), (stream, {}))
        if stream.form == first.form:  # Two names may collide, and a repeated series would fail the scrape.
            series.setdefault(_labels(point.attributes), point)
    lines = [*_head("target_info", "gauge", "The process."), _sample("target_info", _labels(resource), 1)]
    for name, (stream, series) in families.items():
        if stream.form == "explicit":
            lines += _head(name, "histogram", stream.description)
            for labels, point in series.items():
                lines += _histogram(name, labels, point, open_metrics)
        elif stream.form == "exponential":
            lines += _distributions(name, stream.description, series)
        else:
            family = name.removesuffix("_total") if stream.monotonic and open_metrics else name
            lines += _head(family, "counter" if stream.monotonic else "gauge", stream.description)
            lines += (_sample(name, labels, point.value) for labels, point in series.items())
    return "\n".join([*lines, "# EOF\n" if open_metrics else ""])


def _histogram(name: str, labels: str, point: Any, exemplars: bool) -> Iterator[str]:
    bounds = (*point.explicit_bounds, math.inf)
    examples = getattr(point, "exemplars", ()) if exemplars else ()
    by_bound = {next(bound for bound in bounds if each.value <= bound): each for each in examples}
    for bound, count in zip(bounds, itertools.accumulate(point.bucket_counts), strict=True):
        line = _sample(f"{name}_bucket", labels, count, f'le="{_number(float(bound))}"')
        if (each := by_bound.get(bound)) is not None:
            ids = f'trace_id="{each.trace_id:032x}",span_id="{each.span_id:016x}"'
            line += f" # {{{ids}}} {_number(each.value)} {each.time_unix_nano / 1e9:.3f}"
        yield line
    yield _sample(f"{name}_count", labels, point.count)
    yield _sample(f"{name}_sum", labels, point.sum)


def _distributions(name: str, description: str, series: Mapping[str, Any]) -> Iterator[str]:
    """The text format has no histogram of signed values that starts afresh, so it gets gauges."""
    yield from _head(f"{name}_quantile", "gauge", description)
    for labels, point in series.items():
        for q, value in zip(QUANTILES, quantiles(point, QUANTILES), strict=True):
            yield _sample(f"{name}_quantile", labels, value, f'quantile="{q}"')
    yield from _head(f"{name}_values", "gauge", "How many values the quantiles are of.")
    yield from (_sample(f"{name}_values", labels, point.count) for labels, point in series.items())


def _head(name: str, kind: str, description: str) -> list[str]:
    text = re.sub(r'[\\\n"]', " ", description)  # The two formats escape these differently.
    return [f"# HELP {name} {text}", f"# TYPE {name} {kind}"]


def _sample(name: str, labels: str, value: float, last: str = "") -> str:
    return f"{name}{{{','.join(filter(None, (labels, last)))}}} {_number(value)}"


def _labels(attributes: Mapping[str, Any]) -> str:
    named = {re.sub(r"^(?=\d)|[^A-Za-z0-9_]", "_", key): str(value) for key, value in attributes.items()}
    return ",".join(f'{key}="{_escaped(value)}"' for key, value in named.items())


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def _number(value: float) -> str:
    if math.isfinite(value):
        return str(value)
    return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
