"""Stock exporters, one try at a time.

An OTLP exporter retries for up to a minute, logs each failure, and then says only that it failed. So it
still reads its variables and connects, but its one request goes through a tap: we keep the real answer,
and it is told that all went well. The tap also puts in metrics that we have encoded ourselves.
"""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.metadata import distributions, entry_points
from typing import Any

from opentelemetry.sdk.metrics.export import MetricExporter, MetricsData

from otel_ml.telemetry import private
from otel_ml.telemetry.sending import answers, variables, wire
from otel_ml.telemetry.sending.answers import Answer, Cause
from otel_ml.telemetry.sending.variables import GRPC, Endpoint, Misconfigured, Signal

_CLASSES = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
}
_GRPC_COMPRESSIONS = {"none": "NoCompression", "gzip": "Gzip", "deflate": "Deflate"}
_COMPRESSORS: dict[str, Any] = {
    "none": bytes,
    "gzip": partial(gzip.compress, compresslevel=3),
    "deflate": zlib.compress,
}
_NO_METRICS = MetricsData([])
_REPLIES = {
    "traces": ("trace.v1.trace_service_pb2", "ExportTraceServiceResponse"),
    "metrics": ("metrics.v1.metrics_service_pb2", "ExportMetricsServiceResponse"),
}


class Link:
    """Any exporter."""

    fork_safe = True  # In the middle of any request but its first.

    def __init__(self, signal: Signal, exporter: Any, name: str) -> None:
        self.signal, self._exporter = signal, exporter
        self.name = name  # Of the destination, which both signals may share.
        self.address = name

    def send(self, data: object) -> Answer:
        with private.uninstrumented(), private.quiet() as logged:
            try:
                if self._exporter.export(data).name == "SUCCESS":
                    return Answer()
            except Exception as error:
                return answers.of_error(error)
        return Answer(Cause.REFUSED, logged[-1] if logged else "")

    def close(self) -> None:
        self._exporter.shutdown()


class OtlpLink(Link):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._heard: Answer | None = None
        self._answered = False
        self._encoded: bytes | None = None
        self._tapped = False
        super().__init__(endpoint.signal, self._connect(), f"OTLP at {endpoint.host or endpoint.shown}")
        self.address, self.fork_safe = endpoint.shown, endpoint.protocol != GRPC

    def send(self, data: object) -> Answer:
        self._exporter, self._heard = self._exporter or self._connect(), None
        if isinstance(data, MetricsData) and self._tapped:
            self._encoded = wire.encode_metrics(data)
            super().send(_NO_METRICS)
            self._encoded = None
        told = self._heard or super().send(data)  # Where there is no tap, the exporter does it all.
        answer = self._heard or told
        self._answered |= answer.cause is None
        secure_grpc = self._endpoint.protocol == GRPC and not self._endpoint.url.startswith("http://")
        if answer.cause is Cause.CUT_OFF and secure_grpc and not self._answered:
            answer = Answer(Cause.CLIENT_CERTIFICATE)  # gRPC tells only its own log why.
        if self._endpoint.protocol == GRPC and answer.cause and not answer.cause.about_data:
            self.close()  # Or gRPC would keep connecting by its own clock, and log each failed handshake.
        return answer._replace(detail=answer.detail and self._endpoint.hide_credentials(answer.detail))

    def close(self) -> None:
        exporter, self._exporter = self._exporter, None
        if exporter is not None:
            exporter.shutdown()

    def _connect(self) -> Any:
        endpoint = self._endpoint
        module, name = _CLASSES[endpoint.signal]
        package = "grpc" if endpoint.protocol == GRPC else "http"
        stock = import_module(f"opentelemetry.exporter.otlp.proto.{package}.{module}")
        private.tame()
        options = {"endpoint": endpoint.url, "timeout": endpoint.timeout}
        if endpoint.protocol != GRPC:
            compression = stock.Compression(endpoint.compression)
            return getattr(stock, name)(**options, compression=compression, session=self._session())
        compression = stock.Compression[_GRPC_COMPRESSIONS[endpoint.compression]]
        exporter = getattr(stock, name)(**options, compression=compression)
        private.wrap_grpc_call(
            exporter, lambda call: self._tap(partial(self._call, call), answers.of_reply, None)
        )
        return exporter

    def _call(self, call: Callable[..., Any], request: Any, **options: Any) -> Any:
        return call(request if self._encoded is None else type(request).FromString(self._encoded), **options)

    def _session(self) -> Any:
        """None leaves the exporter its own, where a credential provider makes that."""
        if any(
            variables.text(f"OTEL_PYTHON_EXPORTER_OTLP_HTTP_{own}CREDENTIAL_PROVIDER")
            for own in ("", f"{self._endpoint.signal.upper()}_")
        ):
            return None
        import requests

        module, name = _REPLIES[self._endpoint.signal]
        reply_class = getattr(import_module(f"opentelemetry.proto.collector.{module}"), name)
        session: Any = requests.Session()
        all_well, request = requests.Response(), session.request
        all_well.status_code = 200

        def post(*arguments: Any, **options: Any) -> Any:
            if self._encoded is not None:
                options["data"] = _COMPRESSORS[self._endpoint.compression](self._encoded)
            # Given outright, or REQUESTS_CA_BUNDLE would beat OTEL_EXPORTER_OTLP_CERTIFICATE. A redirect
            # would turn the POST into a GET, which a login page answers with 200.
            return request(*arguments, **{"verify": session.verify, **options, "allow_redirects": False})

        session.request = self._tap(post, lambda response: answers.of_http(response, reply_class), all_well)
        return session

    def _tap(self, call: Callable[..., Any], read: Callable[[Any], Answer], all_well: object) -> Any:
        self._tapped = True

        def tapped(*arguments: Any, **options: Any) -> object:
            try:
                self._heard = read(call(*arguments, **options))
            except Exception as error:
                self._heard = answers.of_error(error)
            return all_well

        return tapped


def link(signal: Signal, name: str, endpoint: str = "") -> Link:
    """Raises Misconfigured."""
    if name == variables.OTLP:
        return otlp_link(variables.endpoint(signal, endpoint))
    with _starting(name):
        kind = exporter_class(signal, name)
        if signal == "metrics" and not issubclass(kind, MetricExporter):
            raise Misconfigured(f"{name} is a reader: build a MeterProvider with it, and pass that to init")
        return Link(signal, kind(), f"the {name} exporter")


def otlp_link(endpoint: Endpoint) -> Link:
    with _starting(variables.OTLP):
        return OtlpLink(endpoint)


@contextmanager
def _starting(name: str) -> Iterator[None]:
    try:
        with private.quiet():  # What it logs may quote a header.
            yield
    except Misconfigured:
        raise
    except Exception as error:  # An exporter reads variables of its own.
        raise Misconfigured(f"the {name} exporter cannot start: {error}") from error


def exporter_class(signal: Signal, name: str) -> Any:
    group = f"opentelemetry_{signal}_exporter"
    # Our own package first: to read the entry points of every installed one takes ten milliseconds or more.
    ours = [each.entry_points.select(group=group, name=name) for each in distributions(name="otel-ml")]
    for entry_point in next(filter(None, ours), None) or entry_points(group=group, name=name):
        return entry_point.load()
    raise Misconfigured(f"OTEL_{signal.upper()}_EXPORTER lists {name!r}, which no installed package provides")
