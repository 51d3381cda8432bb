"""Every way in which a process can end, and how each of them ends the run first."""

from __future__ import annotations

import atexit
import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from otel_ml._faults import contain
from otel_ml._threads import Background
from otel_ml.recording.run import Run
from otel_ml.recording.termination import sigterm
from otel_ml.store.folder import is_s3

if TYPE_CHECKING:
    from otel_ml.recording.flight import FlightRecorder
    from otel_ml.recording.watchdog import Watchdog

SIGTERM_SECONDS = 4
SIGTERM_UPLOAD_SECONDS = 5  # More for S3. Schedulers commonly allow 30 before they kill.


class Endings:
    """`end` ends the run, and is given the exception that is the reason, if any."""

    def __init__(self, run: Run, end: Callable[[BaseException | None], None]) -> None:
        self._run, self._end = run, end
        self._flight: FlightRecorder | None = None
        self._watchdog: Watchdog | None = None
        settings = run.recorder.options.settings
        self._upload_seconds = min(settings.upload_timeout, SIGTERM_UPLOAD_SECONDS)
        remote = settings.out_dir is not None and is_s3(settings.out_dir)[0]
        self.patience = SIGTERM_SECONDS + remote * math.ceil(self._upload_seconds)

    def start(self) -> None:
        atexit.register(self._at_exit)
        sigterm.follow()

    def on_waking(self) -> None:
        # Registered anew, so that we end before what was imported since, such as the application's providers.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        if self._flight is not None:
            return
        from otel_ml.recording.flight import FlightRecorder
        from otel_ml.recording.watchdog import Watchdog

        self._flight = FlightRecorder(self._run)
        self._watchdog = Watchdog(self._run, self._flight)
        sigterm.listen(self)
        multiprocessing: Any = sys.modules.get("multiprocessing")
        if multiprocessing is not None and multiprocessing.parent_process() is not None:
            from multiprocessing.util import Finalize

            # Its children leave by `os._exit`, which skips atexit.
            Finalize(None, self._at_child_exit, exitpriority=0)

    def record(self, error: BaseException | None) -> None:
        """The run is about to end."""
        if self._flight is not None and self._watchdog is not None:
            try:
                self._flight.failed(error)
            finally:
                self._watchdog.stop()

    def stop(self, *, forked: bool = False) -> None:
        atexit.unregister(self._at_exit)
        self._flight = self._watchdog = None
        sigterm.stop(forked=forked)

    def save(self) -> None:
        if (flight := self._flight) is not None and not self._run.closed:
            flight.signalled()

    def end(self) -> None:
        pipeline, began = self._run.recorder.pipeline, time.monotonic()
        try:
            if (flight := self._flight) is not None and not self._run.closed:
                if pipeline.folder is not None:
                    pipeline.folder.writer.upload_timeout = self._upload_seconds
                flight.terminated()
        except Exception as error:
            contain(error, "saving the record for SIGTERM")
        finally:
            self._end(None)
        self._flush_application(began)

    def _at_exit(self) -> None:
        if self._flight is None:
            try:
                from otel_ml.adapters import unrecorded

                unrecorded.explain(self._run.recorder.options)
            except Exception as error:
                contain(error, "saying why nothing was recorded")
            self._end(None)
            return
        from otel_ml.recording.watchdog import uncaught

        with suppress(KeyboardInterrupt):  # It asks for the exit that is under way.
            self._end(uncaught())

    def _at_child_exit(self) -> None:
        if self._flight is not None:
            error, began = sys.exc_info()[1], time.monotonic()
            # torch's `spawn` catches what the rank raised, and exits.
            self._end(error.__context__ if isinstance(error, SystemExit) and error.code else error)
            self._flush_application(began)

    def _flush_application(self, began: float) -> None:
        """Its providers' own handlers of exit will not run. They share the wait for our backends."""
        from otel_ml.telemetry.destinations import EXIT_SECONDS

        flush = self._run.recorder.pipeline.destinations.flush_application
        with suppress(RuntimeError):  # No thread can start while the interpreter exits.
            (thread := Background("otel-ml flush", flush)).start()
            thread.join(max(began + EXIT_SECONDS - time.monotonic(), 0.4))
