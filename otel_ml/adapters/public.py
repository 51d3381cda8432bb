"""`otel_ml.Adapter`, on which another package builds an adapter. Ours build on `base.py`, and see more."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from otel_ml import _faults
from otel_ml.adapters import base, hooking
from otel_ml.adapters.driving import Driver
from otel_ml.adapters.plugins import Plugin
from otel_ml.collections import ModeKeys
from otel_ml.recording.api import mode_name
from otel_ml.recording.run import Run
from otel_ml.settings.given import Given
from otel_ml.settings.hyperparameters import hyperparameters
from otel_ml.store.notes import TRAINING
from otel_ml.telemetry.step import TRAIN


class Adapter(ABC):
    """Records a framework that otel-ml does not know, from a package of its own.

    Register the subclass under the name of the framework's module:

        [project.entry-points."otel_ml.adapters"]
        lightgbm = "otel_ml_lightgbm:LightGBMAdapter"

    Each run makes one instance, with no arguments, once the program has imported that module. Its hooks
    record with `otel_ml.phase`, `save_scalar` and `save_tensor`. Its errors cost one warning, and no more.
    """

    _otel_ml: Host  # Set before `instrument`.

    @abstractmethod
    def instrument(self) -> None:
        """Hook into the framework, by `around`."""

    def uninstrument(self) -> None:  # noqa: B027
        """Undo what `instrument` did by other means. What `around` did is undone for you."""

    def around(self, owner: object, name: str, hook: hooking.Hook) -> None:
        """Run `hook` around each call of a module's function or a class's method, until the run ends.

        `hook` is a generator function. It is given the call's arguments, and `result = yield` stands for
        the call. The caller gets the function's own result or exception, whatever the hook does. To replace
        arguments, yield them by name, as in `yield {"callbacks": mine}`.

        A function is hooked also where it was imported by name before the run began.
        """
        host = _host_of(self)
        hooking.hook_into(owner, name, hook, host.patches, functools.partial(host.failed, doing=f"in {name}"))

    def contained(self, callback: Callable[..., Any]) -> Callable[..., Any]:
        """For a callback that you hand to the framework: if it raises, it returns None instead.

        It does nothing once the run has ended, and nor does a copy or a pickle of it, which needs no otel-ml.
        So where the framework acts on a callback's result, return that from an outer function of your own.
        """
        return _Contained(callback, _host_of(self))

    def loop(self) -> Loop:
        """Open one for each `fit` or the like. Until it is closed, no other adapter counts steps."""
        return Loop(_host_of(self).run)

    def save_hyperparameters(self, values: object) -> None:
        """Store a mapping, namespace or dataclass with the run. The user's stand, and then the first."""
        recorder = _host_of(self).run.recorder
        recorder.hyperparameters = hyperparameters(Given("values", values)) | recorder.hyperparameters


def _host_of(adapter: Adapter) -> Host:
    if not hasattr(adapter, "_otel_ml"):
        raise RuntimeError(
            f"a {type(adapter).__name__} can only be used from `instrument` on, in the instance that a run "
            "makes; register the class in the entry point group otel_ml.adapters, and install its package"
        )
    return adapter._otel_ml


class Loop:
    """What `Adapter.loop` returns. As a context manager, it is closed with the block."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._driver = None if run.closed else Driver(run)

    def begin_step(self, mode: ModeKeys | str = "train", number: int | None = None) -> None:
        """End the open step, and begin the next where that ended. Inside a step of its mode, it joins that.

        With the framework's own `number`, a resumed training counts on from there, and the rules take a
        0 for the start of another model. Within a run, the count only goes forward.
        """
        name, driver = mode_name(mode), self._driver
        if driver is None:
            return
        driver.end()
        outer = self._run.current()
        is_own = outer is None or outer.mode != name
        if is_own and number is not None:
            driver.resume_at(name, operator.index(number))
        step = driver.begin(name)
        if is_own and number == 0 and name == TRAIN and step is not None and step.number:
            step.note(TRAINING, resumed=False)

    def end_step(self) -> None:
        """Only needed where the step should end before the next begins, or the loop is closed."""
        if self._driver is not None:
            self._driver.end()

    def cancel_step(self) -> None:
        """The open step turned out to be none, as when a framework only calls back after each."""
        if self._driver is not None:
            self._driver.end(counts=False)

    @property
    def tensors_due(self) -> bool:
        """Whether the open step records tensors. Ask before computing one that is dear."""
        return self._driver is not None and self._driver.step is not None and bool(self._driver.step.due)

    def close(self) -> None:
        """It ends the open step."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Loop:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._driver is not None:
            self._driver.close(error if hooking.is_passing(error) else None)


class _Contained:
    def __init__(self, callback: Callable[..., Any], host: Host) -> None:
        self._callback, self._host = callback, host

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._callback(*args, **kwargs) if self._host.patches.active else None
        except Exception as error:
            self._host.failed(error, "in a callback")
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ("", "format")  # A built-in that takes any arguments, and does nothing.


class Host(base.BaseAdapter):
    """Stands for another package's adapter among ours, and keeps its errors from the program."""

    def __init__(self, run: Run, plugin: Plugin) -> None:
        super().__init__(run, plugin.name)
        self._plugin = plugin

    def instrument(self) -> None:
        try:
            adapter = self._load()
            adapter._otel_ml = self
            self.patches.on_undo(functools.partial(self._undo, adapter))
            adapter.instrument()
        except (Exception, SystemExit) as error:
            self.uninstrument()
            self.failed(error if isinstance(error, Exception) else RuntimeError(repr(error)), "to start")

    def failed(self, error: Exception, doing: str) -> None:
        name, _, distribution = self._plugin
        if _faults.strict:
            _faults.contain(error, f"running the adapter {name}")
        _faults.let_through(error)
        _faults.warn_once(
            self._plugin,
            f"the adapter {name} of the package {distribution} failed {doing}; your program goes on "
            f"({type(error).__name__}: {error})",
        )
        _faults.logger.debug("otel-ml: the traceback follows", exc_info=error)

    def _load(self) -> Adapter:
        from pkgutil import resolve_name

        kind = resolve_name(self._plugin.target)
        if not (isinstance(kind, type) and issubclass(kind, Adapter)):
            raise TypeError(f"{self._plugin.target} is no subclass of otel_ml.Adapter")
        return kind()

    def _undo(self, adapter: Adapter) -> None:
        try:
            adapter.uninstrument()
        except Exception as error:
            self.failed(error, "to stop")
