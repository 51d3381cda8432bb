"""Where `tf.estimator` is patched. Its graphs, specs and lists of hooks stay as they are."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from otel_ml._faults import warn_once
from otel_ml.adapters import base
from otel_ml.adapters.estimator import private
from otel_ml.adapters.estimator.description import Description
from otel_ml.adapters.estimator.hook import FirstHook, Hook, Sessions, safely
from otel_ml.adapters.wrapping import wrap
from otel_ml.recording.run import Run
from otel_ml.telemetry.stamps import CHECKPOINT, PAUSE, now
from otel_ml.telemetry.step import EVAL, LOSS, PREDICT, TRAIN

_MODULE = "tensorflow_estimator.python.estimator.estimator"
_MODES = {"train": TRAIN, "eval": EVAL, "infer": PREDICT}


class _Building(threading.local):
    """The `model_fn` that this thread is in."""

    graph: Any = None
    description: Description | None = None


class EstimatorAdapter(base.BaseAdapter):
    def __init__(self, run: Run, module: str) -> None:
        super().__init__(run, module)
        self.sessions = Sessions(run)
        self._building = _Building()
        self._names: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._descriptions: weakref.WeakKeyDictionary[Any, Description] = weakref.WeakKeyDictionary()
        self._hooks: weakref.WeakKeyDictionary[Any, FirstHook] = weakref.WeakKeyDictionary()
        self.patches.on_undo(self.sessions.close)

    def instrument(self) -> None:
        estimator = sys.modules[self.module].Estimator
        if private.model_fn_caller(estimator) is None:
            effect = "an Estimator is recorded only if it is given otel_ml.callback('estimator') as a hook"
            wrap(
                self.patches,
                estimator,
                "__init__",
                self._warning(f"Estimator.{private.CALL_MODEL_FN}", effect),
            )
            return
        wrap(self.patches, estimator, private.CALL_MODEL_FN, self._call_model_fn)
        wrap(self.patches, estimator, "evaluate", self._evaluate)
        wrap(self.patches, estimator, "export_saved_model", self._save)
        wrap(self.patches, tf.compat.v1.train.Saver, "save", self._save)
        wrap(self.patches, tf.compat.v1.train.MonitoredSession, "__init__", self._make_session)
        wrap(self.patches, tf.compat.v1.train.MonitoredSession, "should_stop", self._should_stop)
        wrap(self.patches, tf.GradientTape, "gradient", self._tape_gradient)
        if (module := private.gradients_module()) is not None:
            wrap(self.patches, module, private.DIFFERENTIATE, self._gradients)
        else:
            effect = "an Estimator's gradients are recorded as they are applied, after any clipping"
            wrap(self.patches, estimator, "train", self._warning(private.DIFFERENTIATE, effect))

    def watch(self, model: Any, name: str | None) -> bool:
        if not isinstance(model, sys.modules[self.module].Estimator):
            return False
        self._names[model] = name
        return True

    def missing(self, what: str, effect: str) -> None:
        """Estimator's package has no version of its own to name."""
        warn_once(("estimator", what), f"tensorflow {tf.__version__} has no {what}, so {effect}")

    def _warning(self, what: str, effect: str) -> Callable[..., Any]:
        def around(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.missing(what, effect)
            return original(*args, **kwargs)

        return around

    def _call_model_fn(
        self, original: Any, estimator: Any, /, features: Any, labels: Any, mode: str, config: Any
    ) -> Any:
        building, graph = self._building, tf.compat.v1.get_default_graph()
        if building.description is not None or tf.executing_eagerly() or mode not in _MODES:
            return original(estimator, features, labels, mode, config)  # One Estimator may wrap another.
        description = Description(_MODES[mode], safely(self._names.get, estimator))
        # A replica's tensors are only its part of the whole, which is then looked for in the graph.
        whole = not tf.distribute.has_strategy()
        building.graph, building.description = graph if whole else None, description
        try:
            spec = original(estimator, features, labels, mode, config)
        finally:
            building.graph = building.description = None
        if whole:
            safely(description.note_call, features, labels, spec)
        self._descriptions[graph] = description
        return spec

    def _gradients(self, original: Any, /, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        return self._note_gradients(ys, xs, original(ys, xs, *args, **kwargs))

    def _tape_gradient(
        self, original: Any, tape: Any, /, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return self._note_gradients(target, sources, original(tape, target, sources, *args, **kwargs))

    def _note_gradients(self, targets: Any, sources: Any, gradients: Any) -> Any:
        description = self._building.description
        if description is not None and self._building.graph is tf.compat.v1.get_default_graph():
            safely(description.note_gradients, targets, sources, gradients)
        return gradients

    def _make_session(
        self,
        original: Any,
        session: Any,
        /,
        session_creator: Any = None,
        hooks: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if (description := self._descriptions.get(tf.compat.v1.get_default_graph())) is not None:
            first = self._hooks[session] = FirstHook(_sessions, description)
            hooks = [first, *(hooks or ())]
        original(session, session_creator, hooks, *args, **kwargs)

    def _should_stop(self, original: Any, session: Any) -> Any:
        stopping = original(session)
        if (hook := self._hooks.get(session)) is not None:
            safely(hook.between_runs, stopping)
        return stopping

    def _evaluate(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        before, step, start = self.run.recorder.last, self.run.current(), now()
        try:
            metrics = original(*args, **kwargs)
        finally:
            if step is not None and step.mode == TRAIN:  # `train_and_evaluate` evaluates from within one.
                step.stamp(PAUSE, start, now())
        last = self.run.recorder.last
        if last is not before and last is not None and last.mode == EVAL:
            safely(self._file_metrics, metrics)
        return metrics

    def _file_metrics(self, metrics: dict[str, Any] | None) -> None:
        """Under the evaluation's last step."""
        afterthought = self.run.recorder.afterthought()
        for name, value in (metrics or {}).items():
            if name not in (LOSS, "global_step") and isinstance(
                value, int | float | np.floating | np.integer
            ):
                afterthought.save(name, float(value))
        self.run.recorder.file_afterthought(afterthought)

    def _save(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        step = self.run.current()
        stamps = [] if step is None else step.stamps
        stamps += (CHECKPOINT, now())
        try:
            return original(*args, **kwargs)
        finally:
            stamps += (~CHECKPOINT, now())


def _sessions() -> Sessions | None:
    adapter = base.at_work.get(_MODULE)
    return adapter.sessions if isinstance(adapter, EstimatorAdapter) else None


def make_callback(name: str) -> Hook:
    return Hook(_sessions)
