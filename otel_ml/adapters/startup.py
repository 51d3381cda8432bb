"""Start with no change to the program: from the `.pth` file, or from `opentelemetry-instrument`."""

from __future__ import annotations

import os

from otel_ml._faults import contain, warn_once

_WARNED = "_OTEL_ML_WARNED"
_tried = False
switched_on = False  # From outside the program, by the variable or a launcher.


def start(*, asked: bool = False) -> None:
    """Never raises: a bad setting costs one warning, and the program runs unrecorded."""
    global _tried, switched_on
    if _tried:  # A virtual environment reads its `.pth` files twice.
        return
    _tried = True
    try:
        from otel_ml.adapters.session import switch_on
        from otel_ml.settings import SettingError, enabled

        try:
            if enabled() or (asked and not os.environ.get("OTEL_ML_ENABLED", "").strip()):
                switched_on = True
                switch_on()
        except SettingError as error:
            # The program's child processes start up the same way, and need not repeat it.
            if os.environ.get(_WARNED) != str(error):
                os.environ[_WARNED] = str(error)
                warn_once("start-up", f"not recording, because {error}")
    except Exception as error:
        contain(error, "starting up")


class Instrumentor:
    """What `opentelemetry-instrument` looks for. Only OTEL_ML_ENABLED=false keeps it from starting."""

    def instrumentation_dependencies(self) -> tuple[str, ...]:
        return ()

    def instrument(self, **options: object) -> None:
        start(asked=True)

    def uninstrument(self, **options: object) -> None:
        global _tried, switched_on
        from otel_ml.adapters.session import shutdown

        _tried = switched_on = False
        shutdown()
