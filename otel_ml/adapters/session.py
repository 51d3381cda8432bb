"""Starting and ending the process's one run."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from otel_ml import _faults
from otel_ml.adapters.registry import Adapters
from otel_ml.recording import active
from otel_ml.recording.options import Options
from otel_ml.recording.run import Run
from otel_ml.settings import SettingError, resolve
from otel_ml.telemetry.identity import identify

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.metrics.view import View
    from opentelemetry.trace import TracerProvider

    from otel_ml.collections import Collection, SaveConfig

__all__ = ["get_collections", "init", "shutdown", "watch"]


class Session:
    """What `init` returns. As a context manager, it ends the run when the block ends."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._run = Run(options)
        self._adapters = Adapters(self._run)

    @property
    def run_id(self) -> str:
        return self._options.identity.run_id

    @property
    def out_dir(self) -> str | None:
        """The folder that this attempt is written to, or None if it writes no files."""
        folder = self._run.recorder.pipeline.folder if self._run.recorder.awake or self is _session else None
        return folder.writer.location if folder is not None else None

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *failure: object) -> None:
        if self is _session:
            shutdown()


_session: Session | None = None
_lock = threading.RLock()


def init(
    out_dir: str | os.PathLike[str] | None = None,
    *,
    run_id: str | None = None,
    collections: str | Iterable[str | Collection] | None = None,
    include_regex: str | Iterable[str] | None = None,
    save_interval: int | SaveConfig | None = None,
    trace_interval: int | None = None,
    hyperparameters: object = None,
    config: str | os.PathLike[str] | None = None,
    quiet: bool | None = None,
    views: Iterable[View] | None = None,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    instrument: bool = True,
) -> Session:
    """Start recording. An argument beats its `OTEL_ML_*` variable, and that beats the `config` file.

    Calling it again changes nothing, unless with other settings: then the run ends and a new one starts.

    Args:
        out_dir: The run folder, a path or `s3://bucket/prefix`.
        run_id: Names the run in its spans and metrics.
        collections: Which collections are saved raw, as names or `Collection` objects.
        include_regex: Tensors to save raw, by name.
        save_interval: Record tensors exactly this often, and not as the time budget allows.
        trace_interval: Trace steps exactly this often, and not as the time budget allows.
        hyperparameters: A mapping, `argparse.Namespace` or dataclass to store with the run.
        config: A TOML file, or smdebug's hook JSON.
        quiet: Print no summary at the end.
        views: OpenTelemetry Views, to rename, merge, rescale or drop metrics.
        tracer_provider: Used for spans in place of the global one or a private one. Never shut down.
        meter_provider: Likewise for metrics.
        instrument: False patches no framework, so that only what is marked by hand is recorded.

    Raises:
        SettingError: A ValueError that names the setting and what it allows.
    """
    arguments = {
        "out_dir": out_dir,
        "run_id": run_id,
        "collections": collections,
        "include_regex": include_regex,
        "save_interval": save_interval,
        "trace_interval": trace_interval,
        "hyperparameters": hyperparameters,
        "config": config,
        "quiet": quiet,
    }
    settings = resolve(arguments)
    options = Options(
        settings,
        identify(settings.run_id),
        _checked_views(views),
        _checked("tracer_provider", tracer_provider, "get_tracer", "a TracerProvider"),
        _checked("meter_provider", meter_provider, "get_meter", "a MeterProvider"),
        _checked("instrument", instrument, "bit_length", "True or False"),
    )
    bare = instrument and all(
        v is None for v in (*arguments.values(), views, tracer_provider, meter_provider)
    )
    with _lock:
        if _session is not None and (bare or _session._options == options):
            return _session
        shutdown()
        _faults.forget_warnings()
        session = Session(options)
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true":
            _start(session)
        return session


def shutdown() -> None:
    """End the run, as exit does: undo every patch, write and send what is left, and print the summary."""
    global _session
    with _lock:
        session, _session, active.run = _session, None, None
        if session is not None:
            atexit.unregister(shutdown)
            for action in (session._adapters.stop, session._run.close):
                try:
                    action()
                except Exception as error:
                    _faults.contain(error, "shutting down")


def watch(model: object, name: str | None = None) -> None:
    """Name a model outright, for where it cannot be found: its tensors become `{name}_{parameter}`.

    `name` is its class's unless given. Nothing is attached to the model.
    """
    if (session := _session) is not None:
        try:
            session._adapters.watch(model, name)
        except Exception as error:
            _faults.contain(error, "watching a model")


def get_collections() -> Mapping[str, Collection]:
    """Copies of the run's collections, by name, as its collections file now has them. Empty before `init`."""
    if (session := _session) is None:
        return {}
    session._run.recorder.flush()
    return session._run.recorder.catalog.copy().collections


def _start(session: Session) -> None:
    global _session
    _session, active.run = session, session._run
    session._run.recorder.on_waking = _arrange_exit
    session._run.recorder.on_failure = shutdown
    session._adapters.start()
    atexit.unregister(shutdown)
    atexit.register(shutdown)


def _arrange_exit() -> None:
    # Registered anew, so that we end before whatever was imported since, such as the application's providers.
    atexit.unregister(shutdown)
    atexit.register(shutdown)
    multiprocessing: Any = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, shutdown, exitpriority=0)  # Its children leave by `os._exit`, which skips atexit.


def _after_fork() -> None:
    """The child records only its own work, as a further worker. The parent's buffers are left untouched."""
    global _lock, _session
    _lock = threading.RLock()
    if (parent := _session) is not None:
        _session = active.run = None
        active.step.set(None)
        try:
            parent._adapters.stop()
            _start(Session(replace(parent._options, identity=parent._options.identity.forked())))
        except Exception as error:
            _faults.contain(error, "following a fork")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _checked(key: str, value: Any, attribute: str, allowed: str) -> Any:
    if value is not None and not hasattr(value, attribute):
        raise SettingError(f"{key} must be {allowed}, not {value!r}")
    return value


def _checked_views(views: Any) -> tuple[View, ...]:
    if views is None:
        return ()
    from opentelemetry.sdk.metrics.view import View

    listed = tuple(views) if isinstance(views, Iterable) else (views,)
    if not all(isinstance(view, View) for view in listed):
        raise SettingError(f"views must be a list of opentelemetry.sdk.metrics.view.View, not {views!r}")
    return listed
