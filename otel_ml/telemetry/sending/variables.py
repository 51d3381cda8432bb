"""The standard `OTEL_*` variables that say where telemetry goes. Hand-built providers read none of them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote

from otel_ml._faults import warn_once

Signal = Literal["traces", "metrics"]
SIGNALS: tuple[Signal, Signal] = ("traces", "metrics")

FOLDER = "otel_ml"  # Our own exporters' name among the entry points.
OTLP, SCRAPE = "otlp", "prometheus"
GRPC, HTTP = "grpc", "http/protobuf"

_FILES = ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")
_EXPORT_TIMEOUTS = {"traces": "OTEL_BSP_EXPORT_TIMEOUT", "metrics": "OTEL_METRIC_EXPORT_TIMEOUT"}
_SECRET = re.compile(r"token(?![is])|secret|passw|credential|(api|access).?key|auth(?!or$)", re.I)
# A password may hold any character, so all up to the last `@` counts as credentials.
_ADDRESS = re.compile(
    r"(?P<scheme>\w+://)?(?P<user>.*@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<query>.*)", re.S
)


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
        return _parts(self.url)["host"]

    @property
    def shown(self) -> str:
        return without_credentials(self.url)

    def hide_credentials(self, text: str) -> str:
        """For what a library or a server says, which may quote the request."""
        parts = _parts(self.url)
        headers = [pair.partition("=")[2].strip() for pair in otlp(self.signal, "HEADERS")[1].split(",")]
        for secret in (parts["user"], parts["query"], *headers, *map(unquote, headers)):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text


def endpoint(signal: Signal, given: str = "") -> Endpoint:
    """One that is `given` replaces the variables', and serves both signals as the general one does."""
    name, url = ("the endpoint", given) if given else otlp(signal, "ENDPOINT")
    guess = GRPC if _parts(url)["host"].endswith(":4317") else HTTP
    protocol = _choice(signal, "PROTOCOL", (GRPC, HTTP), guess)
    parts = _parts(url or f"http://localhost:{4317 if protocol == GRPC else 4318}")
    scheme = parts["scheme"].lower()
    if protocol == GRPC:
        url = scheme + parts["host"] if parts["host"] and scheme else url
    elif scheme not in ("http://", "https://") or not parts["host"]:
        raise Misconfigured(f"{name} must start with http:// or https://, not {without_credentials(url)!r}")
    else:
        path = parts["path"] if signal.upper() in name else f"{parts['path'].rstrip('/')}/v1/{signal}"
        url = scheme + parts["user"] + parts["host"] + path + parts["query"]
    if scheme != "http://":
        for name, path in filter(all, (otlp(signal, suffix) for suffix in _FILES)):
            if not os.access(path, os.R_OK):
                raise Misconfigured(f"{name} names the certificate or key {path!r}, which cannot be read")
    name, headers = otlp(signal, "HEADERS")
    if "***" in map(_header_name, filter(str.strip, headers.split(","))):
        warn_once(name, f"{name} must be name=value pairs with commas between; what is not is left out")
    compression = _choice(signal, "COMPRESSION", ("none", "gzip", "deflate"), "none")
    return Endpoint(signal, protocol, url, _timeout(signal), compression)


def exporter_names(signal: Signal, default: str = "") -> list[str]:
    """What OTEL_TRACES_EXPORTER or OTEL_METRICS_EXPORTER lists; unset, `otlp` if there is an endpoint."""
    listed = text(f"OTEL_{signal.upper()}_EXPORTER").lower() or default
    if not listed:
        return [OTLP] if otlp(signal, "ENDPOINT")[1] else []
    return [name for name in dict.fromkeys(map(str.strip, listed.split(","))) if name not in ("", "none")]


def scrape_address(rank: int) -> tuple[str, int]:
    """The ranks of a host serve on consecutive ports."""
    local = filter(str.isdecimal, map(text, ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")))
    port = int(number("OTEL_EXPORTER_PROMETHEUS_PORT", 9464)) + int(next(local, rank))
    return text("OTEL_EXPORTER_PROMETHEUS_HOST") or "localhost", port


def in_force() -> Iterator[tuple[str, str]]:
    """The standard variables that are set, with credentials hidden."""
    for name in sorted(os.environ):
        if name.startswith("OTEL_") and not name.startswith("OTEL_ML_") and (value := text(name)):
            if name.endswith("ENDPOINT"):
                yield name, without_credentials(value)
            elif name.endswith("HEADERS"):
                yield name, ",".join(map(_header_name, value.split(",")))
            else:
                yield name, "***" if is_secret(name) else ",".join(map(_unless_secret, value.split(",")))


def is_secret(key: str) -> bool:
    return bool(_SECRET.search(key))


def _header_name(pair: str) -> str:
    """What is no `name=value` may be a token that was pasted alone."""
    match = re.match(r"\s*([\w-]+)\s*=[^=]", pair)
    return f"{match[1]}=***" if match else "***"


def _unless_secret(pair: str) -> str:
    key, equals, _ = pair.partition("=")
    return f"{key}=***" if equals and is_secret(key) else pair


def without_credentials(url: str) -> str:
    parts = _parts(url)
    user, query = "***@" * bool(parts["user"]), "?***" * bool(parts["query"])
    return parts["scheme"] + user + parts["host"] + parts["path"] + query


def text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def number(variable: str, default: float) -> float:
    try:
        if 0 < (value := float(text(variable) or default)) < math.inf:
            return value
    except ValueError:
        pass
    warn_once(variable, f"{variable} must be a number above 0, not {text(variable)!r}; using {default:g}")
    return default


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


def _parts(url: str) -> dict[str, str]:
    match = _ADDRESS.fullmatch(url)
    assert match is not None  # Every part may be empty.
    return match.groupdict("")
