"""Everything that touches OpenTelemetry's internals. Where one has moved, only its feature is lost."""

from __future__ import annotations

import logging
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from opentelemetry import context

_TAMED = (
    "opentelemetry.exporter.otlp.",
    "opentelemetry.sdk.metrics._internal.exemplar.",
    "opentelemetry.attributes",  # It logs each value that a limit cuts.
    "opentelemetry.util.re",  # It logs a malformed header, with its secret.
)
_logged: ContextVar[list[str] | None] = ContextVar("otel_ml_logged", default=None)


def on_our_thread() -> bool:
    return threading.current_thread().name.startswith("otel-ml ")


class _PrivateRandom:
    """Stands in for `random`, from which exporters time their retries and histograms pick exemplars."""

    def __init__(self) -> None:
        self._own = random.Random()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own if on_our_thread() else random, name)


_RANDOM = _PrivateRandom()


def _randrange(*arguments: int) -> int:
    return _RANDOM.randrange(*arguments)  # type: ignore[no-any-return]


def _keep_ours(record: logging.LogRecord) -> bool:
    """What an exporter logs about our export becomes part of our one warning."""
    if (logged := _logged.get()) is None or record.levelno < logging.WARNING:
        return True
    logged.append(record.getMessage())
    return False


_STAND_INS = (("random", random, _RANDOM), ("randrange", random.randrange, _randrange))


def tame() -> None:
    """Keep our use of the SDK from shifting a seeded program. The application's own behaves as before."""
    for module in _modules():
        for name, original, ours in _STAND_INS:
            if vars(module).get(name) is original:
                vars(module)[name] = ours
        for logger in _loggers(module):
            logger.addFilter(_keep_ours)


def untame() -> None:
    for module in _modules():
        for name, original, ours in _STAND_INS:
            if vars(module).get(name) is ours:
                vars(module)[name] = original
        for logger in _loggers(module):
            logger.removeFilter(_keep_ours)


def _modules() -> list[ModuleType]:
    return [module for name, module in sys.modules.copy().items() if name.startswith(_TAMED)]


def _loggers(module: ModuleType) -> list[logging.Logger]:
    return [value for value in vars(module).values() if isinstance(value, logging.Logger)]


@contextmanager
def quiet() -> Iterator[list[str]]:
    """Yields what the SDK would have logged inside."""
    logged: list[str] = []
    token = _logged.set(logged)
    try:
        yield logged
    finally:
        _logged.reset(token)


@contextmanager
def uninstrumented() -> Iterator[None]:
    """An instrumented HTTP client does not trace what is sent inside."""
    key = getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", "suppress_instrumentation")
    token = context.attach(context.set_value(key, True))
    try:
        yield
    finally:
        context.detach(token)


def context_access() -> tuple[Callable[[], context.Context], Callable[[context.Context], object]]:
    """`get_current` and `attach`, without the Python calls that would double a component's cost."""
    variable = getattr(getattr(context, "_RUNTIME_CONTEXT", None), "_current_context", None)
    if isinstance(variable, ContextVar) and variable.get() is context.get_current():
        return variable.get, variable.set
    return context.get_current, context.attach


def wrap_grpc_call(exporter: Any, wrap: Callable[[Any], Any]) -> None:
    stub = getattr(exporter, "_client", None)
    if stub is not None and hasattr(stub, "Export"):
        stub.Export = wrap(stub.Export)


def views_of(meter_provider: object) -> Sequence[Any]:
    return tuple(getattr(getattr(meter_provider, "_sdk_config", None), "views", ()))


def resource_of(meter_provider: object) -> Any:
    return getattr(getattr(meter_provider, "_sdk_config", None), "resource", None)


def set_id_generator(tracer: Any, generator: object) -> None:
    """Only this tracer is changed: its provider's others keep their generator."""
    if hasattr(tracer, "id_generator"):
        tracer.id_generator = generator
