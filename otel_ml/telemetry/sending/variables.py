"""The standard `OTEL_*` variables that say where telemetry goes. Hand-built providers read none of them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from otel_ml._faults import warn_once
from otel_ml.telemetry import limits
from otel_ml.telemetry.sending import credentials

Signal = Literal["traces", "metrics"]
SIGNALS: tuple[Signal, Signal] = ("traces", "metrics")

FOLDER = "otel_ml"  # Our own exporters' name among the entry points.
OTLP, SCRAPE = "otlp", "prometheus"
GRPC, HTTP = "grpc", "http/protobuf"

_ALIASES = {"otlp_proto_grpc": GRPC, "otlp_proto_http": HTTP}  # The stock exporters' entry points.
_NUMBERS = re.compile(
    r"OTEL_(BSP_(SCHEDULE_DELAY|EXPORT_TIMEOUT|MAX_(QUEUE|EXPORT_BATCH)_SIZE)|METRIC_EXPORT_(INTERVAL|TIMEOUT)"
    r"|EXPORTER_OTLP_(TRACES_|METRICS_)?TIMEOUT|EXPORTER_PROMETHEUS_PORT)"
)
_SAMPLERS = ("always_on", "always_off", "traceidratio")
_EXPORT_TIMEOUTS = {"traces": "OTEL_BSP_EXPORT_TIMEOUT", "metrics": "OTEL_METRIC_EXPORT_TIMEOUT"}


class Misconfigured(Exception):
    """Its text names the variable and what is allowed."""


@dataclass(frozen=True)
class Endpoint:
    """Where one signal goes by OTLP."""

    signal: Signal
    protocol: str
    url: str
    timeout: float  # Seconds for one request.
    compression: str

    @property
    def host(self) -> str:
        return credentials.url_parts(self.url)["host"]

    @property
    def shown(self) -> str:
        return credentials.bare_url(self.url)

    def hide_credentials(self, text: str) -> str:
        """For what a library or a server says, which may quote the request, or only its token."""
        return credentials.hidden_in(text, self.url, otlp(self.signal, "HEADERS")[1])


def endpoint(signal: Signal, given: str = "") -> Endpoint:
    """One that is `given` replaces the variables', and serves both signals as the general one does."""
    name, url = ("the endpoint", given) if given else otlp(signal, "ENDPOINT")
    guess = GRPC if credentials.url_parts(url)["host"].endswith(":4317") else HTTP
    named = next(filter(None, map(_ALIASES.get, _listed(signal))), None)
    protocol = named or _choice(signal, "PROTOCOL", (GRPC, HTTP), guess)
    parts = credentials.url_parts(url or f"http://localhost:{4317 if protocol == GRPC else 4318}")
    scheme = parts["scheme"].lower()
    if protocol == GRPC:
        url = scheme + parts["host"] if parts["host"] and (scheme or parts["user"] or parts["query"]) else url
    elif scheme not in ("http://", "https://") or not parts["host"]:
        raise Misconfigured(f"{name} must start with http:// or https://, not {credentials.bare_url(url)!r}")
    else:
        path = parts["path"] if signal.upper() in name else f"{parts['path'].rstrip('/')}/v1/{signal}"
        url = scheme + parts["user"] + parts["host"] + path + parts["query"]
    if scheme != "http://":
        for name, path in filter(all, (otlp(signal, suffix) for suffix in credentials.FILES)):
            if credentials.is_contents(path):
                raise Misconfigured(f"{name} must be the path of a certificate or key, not its contents")
            if not os.access(path, os.R_OK):
                raise Misconfigured(f"{name} names the certificate or key {path!r}, which cannot be read")
    name, headers = otlp(signal, "HEADERS")
    if "***" in map(credentials.header_name, filter(str.strip, headers.split(","))):
        warn_once(name, f"{name} must be name=value pairs with commas between; what is not is left out")
    compression = _choice(signal, "COMPRESSION", ("none", "gzip", "deflate"), "none")
    return Endpoint(signal, protocol, url, _timeout(signal), compression)


def exporter_names(signal: Signal, default: str = "") -> list[str]:
    """What OTEL_TRACES_EXPORTER or OTEL_METRICS_EXPORTER lists; unset, `otlp` if there is an endpoint."""
    listed = [OTLP if name in _ALIASES else name for name in _listed(signal, default)]
    if listed == [""]:
        return [OTLP] if otlp(signal, "ENDPOINT")[1] else []
    return [name for name in dict.fromkeys(listed) if name not in ("", "none")]


def _listed(signal: Signal, default: str = "") -> list[str]:
    return [name.strip() for name in (text(f"OTEL_{signal.upper()}_EXPORTER").lower() or default).split(",")]


def scrape_address(rank: int) -> tuple[str, int]:
    """The ranks of a host serve on consecutive ports."""
    local = filter(str.isdecimal, map(text, ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")))
    port = int(number("OTEL_EXPORTER_PROMETHEUS_PORT", 9464)) + int(next(local, rank))
    return text("OTEL_EXPORTER_PROMETHEUS_HOST") or "localhost", port


def in_force() -> Iterator[tuple[str, str]]:
    """The standard variables that are set, with credentials hidden."""
    for name in sorted(os.environ):
        if name.startswith("OTEL_") and not name.startswith("OTEL_ML_") and (value := text(name)):
            yield name, credentials.shown(name, value)


def problems() -> Iterator[str]:
    """Of the variables that a run would do without."""
    yield from limits.problems().values()
    for name in filter(_NUMBERS.fullmatch, sorted(os.environ)):
        if text(name) and _positive(text(name)) is None:
            yield _no_number(name)
    sampler, share = text("OTEL_TRACES_SAMPLER"), text("OTEL_TRACES_SAMPLER_ARG")
    kind = sampler.lower().removeprefix("parentbased_")
    if sampler and kind not in _SAMPLERS:
        allowed = f"{', '.join(_SAMPLERS)}, or one of them after parentbased_"
        yield f"OTEL_TRACES_SAMPLER must be {allowed}, not {sampler!r}"
    elif kind == "traceidratio" and share and not 0 <= _float(share) <= 1:
        yield f"OTEL_TRACES_SAMPLER_ARG must be a number from 0 to 1, not {share!r}"


def text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def number(variable: str, default: float) -> float:
    if (value := _positive(text(variable))) is None and text(variable):
        warn_once(variable, f"{_no_number(variable)}; using {default:g}")
    return value or default


def _no_number(variable: str) -> str:
    return f"{variable} must be a number above 0, not {text(variable)!r}"


def _positive(given: str) -> float | None:
    return value if 0 < (value := _float(given)) < math.inf else None


def _float(given: str) -> float:
    try:
        return float(given)
    except ValueError:
        return math.nan


def otlp(signal: Signal, suffix: str) -> tuple[str, str]:
    """The signal's own variable if that is set, and else the general one: its name and its value."""
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{suffix}"
    name = own if text(own) else f"OTEL_EXPORTER_OTLP_{suffix}"
    return name, text(name)


def _choice(signal: Signal, suffix: str, allowed: tuple[str, ...], default: str) -> str:
    name, value = otlp(signal, suffix)
    if value and value.lower() not in allowed:
        raise Misconfigured(f"{name} must be {' or '.join(allowed)}, not {value!r}")
    return value.lower() or default


def _timeout(signal: Signal) -> float:
    # The specification says milliseconds and Python's exporters read seconds, so people write either.
    given = number(otlp(signal, "TIMEOUT")[0], 10)
    return min(given / 1000 if given >= 100 else given, number(_EXPORT_TIMEOUTS[signal], 30_000) / 1000)
