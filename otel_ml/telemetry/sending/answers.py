"""What came of one request, and the likely cause if it failed."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum
from typing import Any, NamedTuple

from otel_ml.telemetry.sending.variables import Signal


class Cause(Enum):
    """Each value is what the user is told."""

    PORT = "the connection is refused. Check the port, and that the server is up"
    HOST = "the host is not found. Check its name"
    SILENCE = "no answer came in time. Check the host and port, and that the server is not overloaded"
    CUT_OFF = (
        "the connection was cut. Check the port and the protocol (4317 is usually grpc, 4318 http/protobuf), "
        "and whether the server needs https:// or a client certificate"
    )
    BUSY = "the server is busy or unavailable"
    SPEAKS_GRPC = "the protocol is wrong: this port speaks gRPC. Set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"
    SPEAKS_HTTP = (
        "the protocol is wrong: this port speaks HTTP. Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf"
    )
    SPEAKS_TLS = "the server expects TLS. Start the endpoint with https://"
    NO_TLS = "the server does not speak TLS. Start the endpoint with http://"
    CERTIFICATE = (
        "the server's certificate is not trusted, or is for another name. "
        "Set OTEL_EXPORTER_OTLP_CERTIFICATE to its authority's file"
    )
    CLIENT_CERTIFICATE = (
        "the server seems to want a client certificate that it trusts. "
        "Check OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY"
    )
    CREDENTIALS = "the credentials are missing, malformed or refused. Check OTEL_EXPORTER_OTLP_HEADERS"
    ADDRESS = "the endpoint is not a valid address"
    WEB_PAGE = "this is a web page, not an OTLP receiver. Check the port and the path"
    MOVED = "the server redirects. Check the endpoint's path, and whether it needs https://"
    PATH = "the path is wrong, or the server takes no {signal}. {advice}"
    SIGNAL = "the server takes no {signal}. Set OTEL_{SIGNAL}_EXPORTER=none, or give them their own endpoint"
    TOO_LARGE = "a single span or point is too large for the server"
    TOO_OLD = "the points are too old or out of order. Widen Prometheus's out_of_order_time_window"
    TOO_NEW = "the points are from the server's future. Check the clocks"
    REFUSED = "the data was refused"
    IN_PART = "some of the data was refused"

    @property
    def transient(self) -> bool:
        return self in (Cause.PORT, Cause.HOST, Cause.SILENCE, Cause.CUT_OFF, Cause.BUSY)

    @property
    def about_data(self) -> bool:
        """Other data may get through, since the server is the right one."""
        return self in (Cause.TOO_LARGE, Cause.TOO_OLD, Cause.TOO_NEW, Cause.REFUSED, Cause.IN_PART)


_PATH_ADVICE = {
    "traces": "Only OTEL_EXPORTER_OTLP_ENDPOINT gets /v1/traces added. "
    "For Prometheus alone, set OTEL_TRACES_EXPORTER=none",
    "metrics": "Prometheus takes them at /api/v1/otlp/v1/metrics, with --web.enable-otlp-receiver. "
    "For Jaeger alone, set OTEL_METRICS_EXPORTER=none",
}


class Answer(NamedTuple):
    cause: Cause | None = None  # None if all was taken.
    detail: str = ""
    wait: float = 0  # Seconds that the server asks for before the next try.
    rejected: int = 0

    def explain(self, signal: Signal) -> str:
        assert self.cause is not None
        text: str = self.cause.value.format(signal=signal, SIGNAL=signal.upper(), advice=_PATH_ADVICE[signal])
        detail = " ".join(self.detail.split())[:200]
        return f"{text} ({detail})" if detail else text


def _table(**patterns: str) -> list[tuple[re.Pattern[str], Cause]]:
    return [(re.compile(pattern, re.I), Cause[name]) for name, pattern in patterns.items()]


# In the words of requests, gRPC, OpenSSL and BoringSSL. The first that fits decides.
_FAILURES = _table(
    CERTIFICATE=r"CERTIFICATE_VERIFY_FAILED|not in peer certificate|Hostname Verification|NO_CERTIFICATE_OR",
    CLIENT_CERTIFICATE=r"alert.(certificate.required|bad.certificate|unknown.ca)|PEM lib|KEY_VALUES_MISMATCH",
    NO_TLS=r"WRONG_VERSION_NUMBER|record.layer.failure|UNKNOWN_PROTOCOL|packet length too long",
    SPEAKS_GRPC=r"BadStatusLine\(.\\x00",
    SPEAKS_TLS=r"BadStatusLine\(.\\x15",
    SPEAKS_HTTP=r"http1\.x server|Failed parsing HTTP/2|Expected SETTINGS frame",
    CREDENTIALS=r"InvalidHeader|Invalid metadata|metadata was invalid|Illegal header",
    ADDRESS=r"InvalidURL|InvalidSchema|MissingSchema|LocationParseError",
    PORT=r"Connection refused|actively refused",
    HOST=r"NameResolution|service not known|nodename nor|getaddrinfo|DNS |errors resolving|name resol",
    SILENCE=r"timed? ?out|Deadline.Exceeded|No route to host|unreachable",
    CUT_OFF=r"Connection (reset|aborted)|Broken pipe|Socket closed|EOF|end of TCP stream|failed to connect",
)
_REFUSALS = _table(
    SPEAKS_TLS=r"HTTP request (was sent )?to (an )?HTTPS",
    TOO_LARGE=r"too large|larger than max",
    TOO_NEW=r"in the future",
    TOO_OLD=r"too old|out of order|out of bounds",
)
_STATUSES = {
    **dict.fromkeys((401, 403, 407), Cause.CREDENTIALS),
    **dict.fromkeys((404, 405, 501), Cause.PATH),
    **dict.fromkeys((408, 429, 502, 503, 504), Cause.BUSY),
    **dict.fromkeys(range(300, 400), Cause.MOVED),
    413: Cause.TOO_LARGE,
    415: Cause.SPEAKS_GRPC,
}
_CODES = {
    **dict.fromkeys(("UNAUTHENTICATED", "PERMISSION_DENIED"), Cause.CREDENTIALS),
    **dict.fromkeys(
        ("CANCELLED", "RESOURCE_EXHAUSTED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"), Cause.BUSY
    ),
    "DEADLINE_EXCEEDED": Cause.SILENCE,
    "UNIMPLEMENTED": Cause.SIGNAL,
}


def of_error(error: Exception) -> Answer:
    """The request raised. A cause that is known gets no detail, since that may quote a header."""
    if not (callable(getattr(error, "code", None)) and hasattr(error, "details")):
        text = f"{type(error).__name__}: {error}"
        cause = _first(_FAILURES, text)
        return (
            Answer(cause)
            if cause
            else Answer(Cause.BUSY if isinstance(error, OSError) else Cause.REFUSED, text)
        )
    call: Any = error
    code, text = call.code().name, call.details() or ""
    if code == "UNAVAILABLE" and (cause := _first(_FAILURES, text)):
        return Answer(cause)
    cause = _first(_REFUSALS, text) or _CODES.get(code, Cause.REFUSED)
    return Answer(cause, f"{code}: {text}" if cause.about_data else code, _retry_delay(call))


def of_http(response: Any, reply_class: Any) -> Answer:
    status, kind = response.status_code, response.headers.get("Content-Type", "")
    if status >= 300:
        # The body is text or a protobuf Status, whose message is readable as it stands.
        text = max(
            re.findall(r"[ -~]+", response.content[:4096].decode(errors="replace")), key=len, default=""
        )
        cause = _STATUSES.get(status) or _first(_REFUSALS, text) or Cause.REFUSED
        detail = f"HTTP {status}: {text}" if cause.about_data and text else f"HTTP {status}"
        return Answer(cause, detail, _retry_after(response.headers.get("Retry-After", "").strip()))
    if "html" in kind:
        return Answer(Cause.WEB_PAGE)
    try:
        return of_reply(reply_class.FromString(response.content))
    except Exception:  # Some servers answer in JSON, or with a word. The status is what counts.
        return Answer()


def of_reply(reply: Any) -> Answer:
    part = reply.partial_success
    rejected = getattr(part, "rejected_spans", 0) or getattr(part, "rejected_data_points", 0)
    return Answer(Cause.IN_PART, part.error_message, rejected=rejected) if rejected > 0 else Answer()


def _first(table: list[tuple[re.Pattern[str], Cause]], text: str) -> Cause | None:
    return next((cause for pattern, cause in table if pattern.search(text)), None)


def _retry_after(header: str) -> float:
    """Seconds, or a date."""
    with suppress(ValueError, TypeError, OverflowError):
        if header.isdecimal():
            return float(header)
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0)
    return 0


def _retry_delay(call: Any) -> float:
    """OTLP puts it among the details of the status. Python's exporters look in a field of its own."""
    from google.rpc.error_details_pb2 import RetryInfo
    from google.rpc.status_pb2 import Status

    trailers = dict(call.trailing_metadata() or ())
    with suppress(Exception):  # What cannot be decoded asks for nothing.
        asked = RetryInfo.FromString(trailers.get("google.rpc.retryinfo-bin", b""))
        for detail in Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
            detail.Unpack(asked)  # It leaves out a detail of another kind.
        return float(asked.retry_delay.ToNanoseconds() / 1e9)
    return 0
