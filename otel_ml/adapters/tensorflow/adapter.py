"""TensorFlow 2: loops written with `GradientTape`, and `tf.summary`."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from otel_ml.adapters.base import BaseAdapter, Patches, at_work
from otel_ml.adapters.keras import hearing
from otel_ml.adapters.keras.capture import Capture
from otel_ml.adapters.keras.hearing import Board, Listener, safely
from otel_ml.adapters.keras.notes import Kind, Note, Rows
from otel_ml.adapters.keras.private import whole
from otel_ml.adapters.tensorflow import graphs, private
from otel_ml.adapters.tensorflow.nesting import Nesting
from otel_ml.adapters.tensorflow.replicas import Replicas
from otel_ml.adapters.tensorflow.retraces import Retraces
from otel_ml.adapters.tensorflow.tape_loop import TapeLoop
from otel_ml.adapters.wrapping import argument, wrap
from otel_ml.recording.run import Run
from otel_ml.telemetry.stamps import BACKWARD, FORWARD, now

Original = Callable[..., Any]


class _Thread(threading.local):
    loop: TapeLoop | None = None
    forward_began = 0

    def __init__(self) -> None:
        self.nesting = Nesting()


class TensorFlowAdapter(BaseAdapter):
    def __init__(self, run: Run, module: str) -> None:
        super().__init__(run, module)
        self._capture = Capture.of(run)
        self._thread = _Thread()
        self._loops: weakref.WeakSet[TapeLoop] = weakref.WeakSet()
        self._replicas: Replicas | None = None
        self._reads_traces = True

    def instrument(self) -> None:
        patches = self.patches
        self._reads_traces = graphs.install(patches)
        patches.replace(Board, "outside_keras", staticmethod(self._listener))
        patches.replace(graphs, "retraces", Retraces(self.run))
        wrap(patches, tf.GradientTape, "__enter__", self._tape_entered)
        wrap(patches, tf.GradientTape, "__exit__", self._tape_left)
        wrap(patches, tf.GradientTape, "gradient", self._gradient)
        wrap(patches, tf.distribute.Strategy, "run", self._strategy_run)
        for owner, name in (
            (tf.train.Checkpoint, "save"),
            (tf.train.Checkpoint, "write"),
            (tf.train.CheckpointManager, "save"),
        ):
            wrap(patches, owner, name, _checkpoint)
        if hasattr(tf.summary, "scalar"):
            wrap(patches, tf.summary, "scalar", _summary)

    def uninstrument(self) -> None:
        try:
            for loop in list(self._loops):
                loop.close()
        finally:
            super().uninstrument()

    def watch(self, model: Any, name: str | None) -> bool:
        if is_ours := isinstance(model, tf.Module):
            self._capture.watch(model, name)
        return is_ours

    def keras_takes_over(self, patches: Patches | None) -> None:
        """One of its loops begins. It gives `patches` if that runs on TensorFlow, to have its graphs read."""
        if patches is not None and not graphs.install(patches):
            graphs.say_unreadable()
        if self._thread.loop is not None and not self._thread.loop.tapes:
            self._thread.loop.close()

    def _listener(self) -> Listener | None:
        if self._replicas is not None and (
            self._replicas.owner == threading.get_ident() or private.is_replica_thread()
        ):
            return self._replicas
        if not getattr(at_work.get("keras"), "automatic", False) and _is_in_keras_loop():
            return None
        if (loop := self._thread.loop) is None:
            loop = self._thread.loop = TapeLoop(self._capture)
            self._loops.add(loop)
        return loop

    def _tape_entered(self, original: Original, tape: Any) -> Any:
        if tf.executing_eagerly():
            if isinstance(loop := hearing.listener(), TapeLoop):
                safely(loop.tape_opens)
            self._thread.forward_began = self._thread.forward_began or now()
        self._thread.nesting.opens(tape)
        entered = original(tape)
        hearing.here.called_a_model &= hearing.here.tapes > 0
        hearing.here.tapes += 1
        return entered

    def _tape_left(self, original: Original, tape: Any, kind: Any, error: Any, traceback: Any) -> Any:
        result = original(tape, kind, error, traceback)
        self._thread.nesting.closes(tape)
        hearing.here.tapes = max(hearing.here.tapes - 1, 0)
        if tf.executing_eagerly():
            safely(self._forward_ends, error)
        return result

    def _forward_ends(self, error: BaseException | None) -> None:
        listener = hearing.listener()
        if isinstance(listener, TapeLoop):
            listener.tapes = max(listener.tapes - 1, 0)
            if listener.tapes:
                return
        start, self._thread.forward_began = self._thread.forward_began, 0
        if listener is not None and start:
            listener.stamp(FORWARD, start, now())
            if error is not None:
                listener.fail(error)

    def _gradient(self, original: Original, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        start, gradients = now(), original(tape, *args, **kwargs)
        # With `output_gradients`, it is a piece of another backward pass or of a Jacobian.
        if argument(args, kwargs, 2, "output_gradients") is None and not graphs.is_left_alone():
            target, sources = argument(args, kwargs, 0, "target"), argument(args, kwargs, 1, "sources")
            safely(self._backward, tape, start, target, sources, gradients)
        return gradients

    def _backward(self, tape: Any, start: int, target: Any, sources: Any, gradients: Any) -> None:
        eager, end = tf.executing_eagerly(), now()
        pairs = [
            (whole(source), gradient)
            for source, gradient in zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=True)
            if gradient is not None and getattr(source, "trainable", False)
        ]
        listener = hearing.listener() if eager else None
        if not pairs:
            if isinstance(listener, TapeLoop):
                listener.tape_was_no_training()
            return
        if not eager and not self._reads_traces:
            graphs.say_unreadable()
        if listener is not None:
            if self._thread.forward_began:  # The tape is asked before it is left.
                listener.stamp(FORWARD, self._thread.forward_began, start)
                self._thread.forward_began = end
            listener.stamp(BACKWARD, start, end)
        about = tuple(weakref.ref(variable) for variable, _ in pairs)
        tensors = [Rows(g.values, g.indices) if isinstance(g, tf.IndexedSlices) else g for _, g in pairs]

        def make(wanted: bool) -> list[Note]:
            note = Note(Kind.BACKWARD, about, [_total(tf.nest.flatten(target))], tensors)
            self._thread.nesting.differentiated(tape, note)
            return [note]

        hearing.offer(hearing.tensorflow_tracer, make)

    def _strategy_run(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        listener = hearing.listener() if tf.executing_eagerly() and self._replicas is None else None
        if listener is None or args[0].num_replicas_in_sync < 2:
            return original(*args, **kwargs)
        replicas = self._replicas = Replicas(listener)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            safely(replicas.fail, error)
            raise
        finally:
            self._replicas = None
        safely(replicas.hand_over)
        return result


def _total(targets: Sequence[Any]) -> Any:
    """A tape differentiates the sum of all that it is given."""
    if len(targets) == 1 and tf.is_tensor(targets[0]) and targets[0].shape.rank == 0:
        return targets[0] if not hasattr(targets[0], "assign") else tf.identity(targets[0])
    return tf.add_n([tf.reduce_sum(tf.cast(tf.stop_gradient(each), tf.float32)) for each in targets])


def _checkpoint(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    if not tf.executing_eagerly():
        return original(*args, **kwargs)
    return hearing.timing_checkpoint(original, *args, **kwargs)


def _summary(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    written = original(*args, **kwargs)
    name, value = argument(args, kwargs, 0, "name"), argument(args, kwargs, 1, "data")
    if isinstance(name, str) and not callable(value) and not graphs.is_left_alone():
        tag = f"{scope}/{name}" if (scope := tf.get_current_name_scope()) else name
        safely(_offer_summary, tag, value, written if private.has_summary_writer() else 1.0)
    return written


def _offer_summary(name: str, value: Any, written: Any) -> None:
    if (
        tf.executing_eagerly() and hearing.here.listener is not None
    ):  # Such as TensorBoard's, from a callback.
        if bool(written) and (adapter := at_work.get("tensorflow")) is not None:
            Capture.of(adapter.run).summary(name, float(tf.reshape(tf.cast(value, tf.float64), ())))
    else:
        hearing.offer(
            hearing.tensorflow_tracer,
            lambda _: [Note(Kind.SUMMARY, name, [tf.reshape(tf.cast(value, tf.float64), ()), written])],
        )


def _is_in_keras_loop() -> bool:
    """Where Keras's adapter is off, its `fit` is no custom loop."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        is_loop = frame.f_code.co_name in ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch")
        if is_loop and frame.f_globals.get("__name__", "").startswith("keras."):
            return True
        frame = frame.f_back
    return False
