"""What the user's Views make of each instrument.

The SDK cannot take a finished histogram, so we aggregate ourselves, and must apply Views ourselves too.
A View has no public fields, but it can be asked: record a probe in a throwaway provider and see what
comes out. Views never select by attribute value, so one answer serves all of an instrument's series.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from opentelemetry.sdk import metrics as sdk
from opentelemetry.sdk.metrics import Histogram, MeterProvider, export, view
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_ml._version import __version__
from otel_ml.telemetry import names
from otel_ml.telemetry.instruments import Instrument
from otel_ml.telemetry.sdk_instrument import SdkInstrument

MAX_SCALE, MAX_SIZE = 3, 512  # As in `Collection.view`.

# Picking an exemplar draws from the user's global `random`. OpenTelemetry 1.27 has none.
_QUIET: Any = {"exemplar_filter": sdk.AlwaysOffExemplarFilter()} if hasattr(sdk, "ExemplarFilter") else {}


@dataclass(frozen=True, eq=False)
class Stream:
    """One metric that an instrument feeds."""

    name: str
    unit: str
    description: str
    keys: frozenset[str]  # The attributes that survive.
    form: Literal["last", "sum", "explicit", "exponential"]
    monotonic: bool = False
    bounds: tuple[float, ...] = ()
    max_scale: int = MAX_SCALE
    max_size: int = MAX_SIZE
    snapshots: bool = False  # Each point stands alone, and does not include those before it.
    scope: InstrumentationScope | None = None  # If not ours.

    @property
    def is_total(self) -> bool:
        return not self.snapshots and (self.monotonic or self.form in ("explicit", "exponential"))


class Views:
    def __init__(self, views: Sequence[view.View] = ()) -> None:
        self._views = tuple(views)
        self._streams: dict[Instrument, tuple[Stream, ...]] = {}
        self._by_definition: dict[tuple[Any, ...], Stream] = {}

    def adopt(self, views: Sequence[view.View]) -> None:
        """Those of the application's provider, unless we were given our own."""
        if views and not self._views:
            self._views = tuple(views)
            self._streams.clear()

    def streams(self, instrument: Instrument) -> tuple[Stream, ...]:
        """Empty if the instrument is dropped."""
        if instrument not in self._streams:
            found = self._ask(instrument) if self._views else [_default(instrument)]
            # Views may give two instruments one name. They then feed one stream, and their series merge.
            self._streams[instrument] = tuple(
                self._by_definition.setdefault((s.name, s.form, s.keys, s.bounds), s) for s in found
            )
        return self._streams[instrument]

    def _ask(self, instrument: Instrument) -> list[Stream]:
        streams = []
        for index, metric in enumerate(self._probe(instrument, [1.5])):
            point: Any = metric.data.data_points[0]
            form: dict[str, Any] = {"form": "last"}
            if isinstance(metric.data, export.Sum):
                form = {"form": "sum", "monotonic": instrument.kind in ("counter", "duration")}
            elif isinstance(metric.data, export.Histogram):
                form = {"form": "explicit", "bounds": tuple(point.explicit_bounds)}
            elif isinstance(metric.data, export.ExponentialHistogram):
                scale = min(point.scale, MAX_SCALE)
                size = self._max_size(instrument, index, scale)
                form = {"form": "exponential", "max_scale": scale, "max_size": size}
            keys = frozenset(point.attributes or ())
            form["snapshots"] = instrument.kind == "tensor"
            streams.append(Stream(metric.name, instrument.unit, metric.description or "", keys, **form))
        return streams

    def _max_size(self, instrument: Instrument, index: int, scale: int) -> int:
        """The most buckets that two values may span before the View's histogram lowers its scale."""
        fits, too_many = 2, int(2000 * 2.0**scale) + 1  # Nearly the whole range of a float.
        while too_many - fits > 1:
            size = (fits + too_many) // 2
            values = [2.0 ** ((bucket - size // 2 + 0.5) / 2.0**scale) for bucket in (0, size - 1)]
            point: Any = self._probe(instrument, values)[index].data.data_points[0]
            fits, too_many = (size, too_many) if point.scale >= scale else (fits, size)
        return fits

    def _probe(self, instrument: Instrument, values: list[float]) -> Sequence[export.Metric]:
        # A View that only renames or filters keeps our buckets, because they are the reader's default.
        default: view.Aggregation = view.ExponentialBucketHistogramAggregation(MAX_SIZE, MAX_SCALE)
        if instrument.kind == "duration":
            default = view.ExplicitBucketHistogramAggregation(instrument.bounds)
        reader = export.InMemoryMetricReader(preferred_aggregation={Histogram: default})
        provider = MeterProvider([reader], Resource({}), shutdown_on_exit=False, views=self._views, **_QUIET)
        record = SdkInstrument(provider.get_meter(names.SCOPE, __version__), instrument).record
        for value in values:
            record(value, dict.fromkeys(_default(instrument).keys, "probe"), None)
        data = reader.get_metrics_data()
        provider.shutdown()
        return data.resource_metrics[0].scope_metrics[0].metrics if data and data.resource_metrics else ()


def _default(instrument: Instrument) -> Stream:
    keys = frozenset((names.RUN_ID, names.RANK, *instrument.keys))
    forms: dict[str, dict[str, Any]] = {
        "duration": {"form": "explicit", "bounds": instrument.bounds},
        "tensor": {"form": "exponential", "snapshots": True},
        "gauge": {"form": "last"},
        "counter": {"form": "sum", "monotonic": True},
        "level": {"form": "sum"},
    }
    return Stream(instrument.name, instrument.unit, instrument.description, keys, **forms[instrument.kind])
