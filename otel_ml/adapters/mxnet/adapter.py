"""Where MXNet is patched. Only classes and modules are, never a user's objects."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import mxnet
from mxnet import gluon
from mxnet.ndarray import NDArray

from otel_ml.adapters.base import BaseAdapter
from otel_ml.adapters.mxnet import private
from otel_ml.adapters.mxnet.backward import Backward
from otel_ml.adapters.mxnet.context import Context
from otel_ml.adapters.mxnet.data import Epoch, Waits
from otel_ml.adapters.mxnet.forward import Forward
from otel_ml.adapters.mxnet.updates import Updates
from otel_ml.adapters.mxnet.wrapping import Begin, safely, wrap
from otel_ml.recording.run import Run, Store
from otel_ml.telemetry.step import Step
from otel_ml.tensors import _sources


class MXNetAdapter(BaseAdapter):
    def __init__(self, run: Run, module: str) -> None:
        super().__init__(run, module)
        self._context = Context(run)
        run.scalar_readers.append(self._read_scalar)
        self.patches.on_undo(self._context.engine.report_failure)
        self._teach_conversion()

    def instrument(self) -> None:
        if not hasattr(gluon.Block, "prefix"):
            self._wrap(gluon.Block, "__call__", self._warn_of_version)
            return
        backward = Backward(self._context)
        self._wrap(gluon.Block, "__call__", Forward(self._context).call)
        self._wrap(NDArray, "backward", backward.method)
        self._wrap(mxnet.autograd, "backward", backward.function)
        self._wrap(gluon.utils, "clip_global_norm", backward.clip)
        self._patch_trainers(Updates(self._context, backward, self.missing))
        self._patch_waits(Waits(self._context))

    def watch(self, model: Any, name: str | None) -> bool:
        if not isinstance(model, gluon.Block):
            return False
        self._context.names.watch(model, name)
        if self._context.capture not in self.run.recorder.watchers:
            self.run.recorder.watchers.append(self._context.capture)
        return True

    def _patch_trainers(self, updates: Updates) -> None:
        self._wrap(gluon.Trainer, "__init__", updates.made)
        self._wrap(gluon.Trainer, "allreduce_grads", updates.reduce)
        self._wrap(gluon.Trainer, "step", updates.step)
        self._wrap(gluon.Trainer, "update", updates.step)
        if (original := getattr(mxnet.optimizer.Optimizer, private.LEARNING_RATES, None)) is None:
            return

        @functools.wraps(original)
        def rates(optimizer: Any, indices: Any) -> Any:
            found = original(optimizer, indices)
            safely(updates.note_rates, optimizer, indices, found)
            return found

        self.patches.replace(mxnet.optimizer.Optimizer, private.LEARNING_RATES, rates)

    def _patch_waits(self, waits: Waits) -> None:
        self._wrap(gluon.Block, "save_parameters", waits.save)
        self._wrap(gluon.HybridBlock, "export", waits.save)
        self._wrap(gluon.Trainer, "save_states", waits.save)
        self._wrap(mxnet.io.DataIter, "__next__", waits.fetch)
        original, fetch = gluon.data.DataLoader.__iter__, self._wrapper(Epoch.fetch, waits.fetch)

        @functools.wraps(original)
        def iterate(loader: Any) -> Any:
            batches = original(loader)
            return Epoch(loader, batches).batches(fetch) if self.patches.active else batches

        self.patches.replace(gluon.data.DataLoader, "__iter__", iterate)

    def _wrap(self, owner: Any, name: str, begin: Begin) -> None:
        if hasattr(owner, name):
            self.patches.replace(owner, name, self._wrapper(getattr(owner, name), begin))
        else:
            self.missing(f"{owner.__name__}.{name}", "what it does is not recorded")

    def _wrapper(self, original: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
        return wrap(original, begin, self._context.nesting, self._context.engine, self.patches)

    def _warn_of_version(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.missing("Block.prefix", "its steps are recorded only if they are marked by hand")

    def _teach_conversion(self) -> None:
        """NumPy would read an `NDArray` as a nest of sequences, with one operator for each element."""
        convert, engine = _sources._convert, self._context.engine

        def with_ndarrays(array: Any) -> Any:
            if not isinstance(array, NDArray):
                return convert(array)
            if (values := engine.fetch(array)) is None:
                raise ValueError("the operator that computes it failed")
            return values

        self.patches.replace(_sources, "_convert", with_ndarrays)

    def _read_scalar(self, step: Step, value: Any, store: Store) -> bool:
        if not isinstance(value, NDArray):
            return False
        if value.size != 1:
            raise TypeError(f"it has the shape {value.shape}; use save_tensor")
        self._context.engine.fetch_later(step, value, lambda step, values: store(step, float(values.item())))
        return True
