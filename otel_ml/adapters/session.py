"""Starting and ending the process's one run."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from otel_ml import _faults
from otel_ml.adapters import children, greenlets, misspellings
from otel_ml.adapters.endings import Endings
from otel_ml.adapters.hints import hints
from otel_ml.adapters.registry import ADAPTERS, ALIASES, Adapters
from otel_ml.recording import active
from otel_ml.recording.components.ledger import Ledger
from otel_ml.recording.options import Options
from otel_ml.recording.run import Run
from otel_ml.recording.signals import postponed
from otel_ml.store import share
from otel_ml.store.launch import Origin

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.metrics.view import View
    from opentelemetry.trace import TracerProvider

    from otel_ml.collections import Collection, CollectionManager, SaveConfig
    from otel_ml.diagnosis.rule import Rule

__all__ = ["callback", "get_collections", "init", "shutdown", "watch"]


class Session:
    """What `init` returns. As a context manager, it ends the run with the block, unless it only joined it."""

    def __init__(self, options: Options) -> None:
        self._prepare(options)
        self._owner = True  # False for one that joined, and for a run that the program did not start itself.

    def _prepare(self, options: Options) -> None:
        self._options = options
        self._run = Run(options)
        self._adapters = Adapters(self._run)
        self._endings = Endings(self._run, _end)

    @property
    def run_id(self) -> str:
        """Unless it was given, it can change until the first step, as the process learns its rank."""
        return self._options.origin.identity().run_id

    @property
    def out_dir(self) -> str | None:
        """The folder that this attempt is written to, or None if it writes no files."""
        folder = self._run.recorder.pipeline.folder if self._run.recorder.awake or self._running else None
        return folder.writer.location if folder is not None else None

    @property
    def _running(self) -> bool:
        return _session is not None and _session._run is self._run

    def __enter__(self) -> Session:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._owner and self._running:
            _end(error)

    def _join(self) -> Session:
        """For a further `init`. It takes over a run that was started from outside, if that is still empty."""
        if not self._owner and not self._run.recorder.awake:
            self._owner = True
            return self
        joined = copy.copy(self)
        joined._owner = False
        return joined


_session: Session | None = None
_lock = threading.RLock()


def init(
    out_dir: str | os.PathLike[str] | None = None,
    *,
    run_id: str | None = None,
    collections: str
    | Iterable[str | Collection]
    | Mapping[str, Collection]
    | CollectionManager
    | None = None,
    include_regex: str | Iterable[str] | None = None,
    save_interval: int | SaveConfig | None = None,
    trace_interval: int | None = None,
    hyperparameters: object = None,
    config: str | os.PathLike[str] | None = None,
    quiet: bool | None = None,
    disabled_adapters: str | Iterable[str] | None = None,
    upload_timeout: float | None = None,
    max_series: int | None = None,
    profile_steps: str | int | range | None = None,
    include_workers: str | None = None,
    find_origin: bool | None = None,
    max_folder_size: int | str | None = None,
    stall_timeout: float | None = None,
    rules: str | Mapping[str, object] | None = None,
    custom_rules: str | type[Rule] | Iterable[str | type[Rule]] | None = None,
    stop_on: str | Iterable[str] | None = None,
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
        collections: Which collections are saved raw, as names or `Collection` objects, a dict or a manager.
        include_regex: Tensors to save raw, by name.
        save_interval: Record tensors exactly this often, and not as the time budget allows.
        trace_interval: Trace steps exactly this often, and not as the time budget allows.
        hyperparameters: A mapping, `argparse.Namespace` or dataclass to store with the run.
        config: A TOML file, or smdebug's hook JSON.
        quiet: Print no summary at the end.
        disabled_adapters: Frameworks to leave alone, such as `pytorch`.
        upload_timeout: Seconds that the end of the run waits for S3.
        max_series: The most metric series that tensors and scalars may make.
        profile_steps: Run the framework's profiler for these steps, such as "100-105", into the run folder.
        include_workers: Which ranks export a replicated tensor: "one", or "all".
        find_origin: Check every step for the origin of a NaN or Inf, though that waits for an accelerator.
        max_folder_size: Such as "500MB". Past it the oldest spans and metrics go first; raw tensors stay.
        stall_timeout: The fewest seconds without progress that count as a stall. 0 reports none.
        rules: Thresholds, and rules to turn off, as in {"input_bound.share": 0.5, "overfit": False}.
        custom_rules: Your own rules: subclasses of `Rule`, or files or modules that define them.
        stop_on: Raise `RunStopped` between two steps once one of these rules, or `all`, has a finding.
        views: OpenTelemetry Views, to rename, merge, rescale or drop metrics. Not for your own provider.
        tracer_provider: Used for spans in place of the global one or a private one. Never shut down.
        meter_provider: Likewise for metrics.
        instrument: False patches no framework, so that only what is marked by hand is recorded.

    Raises:
        SettingError: A ValueError that names the setting and what it allows.
    """
    given = dict(locals())
    options = Options.of(given, hints)
    bare = instrument and all(value is None for key, value in given.items() if key != "instrument")
    with _lock:
        if _session is not None and (bare or _session._options == options or _is_sandboxed()):
            return _session._join()
        shutdown()
        _faults.forget_warnings()
        session = Session(options)
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true":
            misspellings.warn(options.settings)
            _start(session)
        return session


def shutdown() -> None:
    """End the run, as exit does: undo every patch, write and send what is left, and print the summary."""
    if not _is_sandboxed():
        _end(None)


def _end(error: BaseException | None) -> None:
    with _lock:
        if (session := _session) is None:
            return
        try:
            with postponed():  # First: a SIGTERM that found no session would leave the run unfinished.
                if _session is session:  # A signal's handler may have ended it meanwhile.
                    _close(session, error)
        finally:
            if _session is None:
                _shut_down(session._endings.stop)


def _close(session: Session, error: BaseException | None) -> None:
    global _session
    _session = active.run = None
    for action in (
        partial(session._endings.record, error),
        session._adapters.stop,
        session._run.close,
        partial(children.finish_for_them, session._options),
        partial(share.announce, None),
    ):
        _shut_down(action)


def _shut_down(action: Callable[[], None]) -> None:
    try:
        action()
    except Exception as error:
        _faults.contain(error, "shutting down")


def regroup() -> None:
    """The process began to record before it knew its rank. Start again, under the one that it has now."""
    with _lock:
        session = _session
        if session is None or not session._options.origin.is_outdated() or session._run.current():
            return
        if session._run.recorder.last is None:
            session._run.loops.forget()  # A look at a batch, or a trial call, is not worth a run of its own.
        _restart(session, replace(session._options, origin=Origin(session._options.settings.run_id, hints)))


def watch(model: object, name: str | None = None) -> None:
    """Name a model outright, for where it cannot be found: its tensors become `{name}_{parameter}`.

    `name` is its class's unless given. Nothing is attached to the model.
    """
    if (session := _session) is not None:
        try:
            session._adapters.watch(model, name)
        except Exception as error:
            _faults.contain(error, "watching a model")


def callback(framework: str) -> Any:
    """A callback or hook to hand to `keras`, `lightning`, `transformers`, `xgboost` or `estimator` yourself.

    It records also where that adapter patches nothing, and nothing counts twice where it does. If no run
    has been started, this starts one. Raises ValueError for any other name.
    """
    known = [name for name, entry in ADAPTERS.items() if entry.has_callback]
    name = str(framework).strip().lower()
    if (adapter := ALIASES.get(name, name)) not in known:
        raise ValueError(f"callback takes one of {', '.join(known)}, not {framework!r}")
    if _session is None:
        init()
    return import_module(f"otel_ml.adapters.{ADAPTERS[adapter].package}.adapter").make_callback(name)


def get_collections() -> Mapping[str, Collection]:
    """Copies of the run's collections, by name, as its collections file now has them. Empty before `init`."""
    if (session := _session) is None:
        return {}
    session._run.recorder.flush()
    return session._run.recorder.catalog.copy().collections


def _start(session: Session) -> None:
    global _session
    _session, active.run = session, session._run
    if _is_sandboxed():
        session._adapters.start()
        return
    session._run.recorder.on_waking = session._endings.on_waking
    session._run.recorder.on_failure = shutdown
    share.announce(session._options.origin, session._options.settings.out_dir)
    session._adapters.start()
    session._endings.start()
    session._adapters.when_imported("multiprocessing", partial(children.invite, follow))
    session._adapters.when_imported(greenlets.EVENTS, partial(greenlets.listen, _renew))


def _renew() -> None:
    """Make the run's locks anew, unless it has begun to record."""
    with _lock:
        if _session is not None and not _session._run.recorder.awake:
            _restart(_session, _session._options)


def _restart(session: Session, options: Options) -> None:
    """The program's handle then stands for the new run."""
    _end(None)
    session._prepare(options)
    _start(session)


def switch_on() -> None:
    """Start from outside the program. Its own `with init():` may then take the run over, and end it."""
    session = init()
    session._owner = False
    misspellings.spare_children(session._options.settings)


def follow(options: Options) -> None:
    """Record in a child process, as its parent does."""
    session = Session(options)
    session._owner = False
    _start(session)


@contextmanager
def set_aside() -> Iterator[None]:
    """The run that is under way, if any, sees nothing of the block, and goes on afterwards."""
    global _session
    with _lock:
        outer, _session, active.run = _session, None, None
        if outer is not None:
            outer._run.settle_loop()
            outer._adapters.stop()
    step, stats = active.step.get(), Ledger.last_stats
    active.step.set(None)
    try:
        yield
    finally:
        active.step.set(step)
        Ledger.last_stats = stats
        if outer is not None:
            with _lock:
                _session, active.run = outer, outer._run
                outer._adapters.start()


@contextmanager
def sandboxed(options: Options) -> Iterator[Run]:
    """A run that only the end of the block ends. It has no handler of exit or of a signal."""
    global _session
    _faults.forget_warnings()
    session = Session(options)
    try:
        _start(session)
        session._run.recorder.wake()
        yield session._run
    finally:
        with _lock:
            _session = active.run = None
            try:
                session._adapters.stop()
            finally:
                session._run.close()


def _is_sandboxed() -> bool:
    return _session is not None and _session._options.sandbox is not None


def _after_fork() -> None:
    """The child records only its own work, as a further worker or rank, and leaves the parent's buffers."""
    global _lock, _session
    _lock = threading.RLock()
    if (parent := _session) is not None:
        _session = active.run = None
        active.step.set(None)
        try:
            parent._endings.stop(forked=True)
            parent._adapters.stop()
            follow(parent._options)
        except Exception as error:
            _faults.contain(error, "following a fork")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
