"""The phase `wait`: where a rank stands still until the others have caught up.

The collectives themselves are left alone, because `torch.compile` and point-to-point batches know them by
identity, and scripts import them by name. Most end in `Work.wait`; those of DDP and DTensor end in C++.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from otel_ml.adapters.base import Patches
from otel_ml.adapters.imports import ImportWatcher
from otel_ml.adapters.pytorch import private, private_distributed
from otel_ml.adapters.pytorch.context import Context
from otel_ml.adapters.pytorch.private import tracing
from otel_ml.adapters.pytorch.wrapping import unseen
from otel_ml.telemetry.stamps import now


class Waiting:
    def __init__(self, context: Context, patches: Patches) -> None:
        self._context, self._patches = context, patches
        self._waits = context.run.recorder.waits
        self._start, self._on_device = 0, False
        self._watches_backward = self._after_graph = False

    def instrument(self) -> None:
        if not torch.distributed.is_available():
            return
        self._replace(torch.distributed.Work, "wait", self._timed_work)
        self._replace(DistributedDataParallel, "_sync_buffers", self._timed)
        self._replace(DistributedDataParallel, "_pre_forward", self._noting_wrapper)
        self._replace(torch.distributed.ProcessGroup, "monitored_barrier", self._timed)
        imports = ImportWatcher()
        self._patches.on_undo(imports.stop)
        for name in (private_distributed.FSDP_COLLECTIVES, private_distributed.FUNCTIONAL_COLLECTIVES):
            imports.when_imported(name, functools.partial(unseen, self._patch_imported, name, None))

    def _patch_imported(self, name: str, _: None) -> None:
        module = sys.modules[name]
        self._replace(module, "_wait_all_gather", self._timed_gather)
        for method in ("wait", "trigger_wait"):  # DTensor's collectives end here.
            self._replace(getattr(module, "AsyncCollectiveTensor", None), method, self._timed)

    def _replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        if (original := getattr(owner, name, None)) is not None:
            wrapper = functools.wraps(original)(wrap(original))
            private.hide_from_dynamo(wrapper, callees_too=False)
            self._patches.replace(owner, name, wrapper)

    # The wrappers

    def _timed(self, original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if tracing() or not unseen(self._begin, True, None):
                return original(*args, **kwargs)
            try:
                return original(*args, **kwargs)
            finally:
                unseen(self._end, None, None)

        return wrapper

    def _timed_work(self, original: Any) -> Any:
        nesting = self._context.nesting

        # By this name and first argument, pybind11 knows not to take it for a subclass's override.
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            # Within a model, an accelerator's current stream may be one that only communicates.
            if tracing() or not unseen(self._begin, not nesting.mute, None):
                return original(work, *args, **kwargs)
            try:
                return original(work, *args, **kwargs)
            finally:
                unseen(self._end, None, None)

        return wait

    def _timed_gather(self, original: Any) -> Any:
        """On the CPU, FSDP's collectives block. On an accelerator, it is the stream that waits for them."""
        timed, devices = self._timed(original), self._context.devices
        private.hide_from_dynamo(timed, callees_too=False)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if tracing() or devices.clock is None:
                return original(*args, **kwargs)
            unseen(self._watch_backward, None, None)
            return timed(*args, **kwargs)

        return wrapper

    def _noting_wrapper(self, original: Any) -> Any:
        def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not tracing():
                unseen(self._watch_backward, module, None)
            return original(module, *args, **kwargs)

        return wrapper

    def _timed_backward(self, original: Any) -> Any:
        """What follows the graph's last node is the wait for the gradients of the other ranks."""

        def wrapper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            hook = (
                None if tracing() or not kwargs.get("accumulate_grad") else unseen(self._hook, outputs, None)
            )
            try:
                return original(outputs, *args, **kwargs)
            finally:
                if hook is not None:
                    unseen(self._backward_ends, hook, None)

        return wrapper

    # What they do

    def _watch_backward(self, module: Any, _: None) -> None:
        """Not sooner, so that a program with one rank pays nothing."""
        self._context.models.replicas.note(module)
        if not self._watches_backward and self._patches.active:
            self._watches_backward = True
            for callback in (Waiting._graph_begins, Waiting._graph_ends):
                private.hide_from_dynamo(callback, callees_too=True)
            self._replace(torch.autograd, "_engine_run_backward", self._timed_backward)

    def _hook(self, outputs: Any, _: None) -> Any:
        node = getattr(outputs[0], "grad_fn", None) if outputs else None
        if node is None or private_distributed.compiles_autograd() or not self._patches.active:
            return None
        return node.register_prehook(self._graph_begins)

    def _graph_begins(self, gradients: object) -> None:
        unseen(private_distributed.after_graph, self._graph_ends, None)

    def _graph_ends(self) -> None:
        self._after_graph |= bool(unseen(self._begin, True, None))

    def _backward_ends(self, hook: Any, _: None) -> None:
        hook.remove()
        if self._after_graph:
            self._after_graph = False
            self._end()

    def _begin(self, on_device: bool, _: None) -> bool:
        """False inside another wait, and on a thread that holds up no step, as one that saves checkpoints."""
        if self._waits.under_way or not self._patches.active or not self._holds_up_steps():
            return False
        self._on_device = on_device
        self._start = self._now()
        self._waits.under_way = True
        return True

    def _end(self, *_: None) -> None:
        self._waits.under_way = False
        self._waits.add(self._start, self._now())

    def _now(self) -> int:
        at, clock = now(), self._context.devices.clock
        if clock is not None and self._on_device and clock.marked is not None and not clock.capturing():
            clock.mark(clock.marked, at)
        return at

    def _holds_up_steps(self) -> bool:
        if threading.current_thread() is threading.main_thread() or private.in_backward():
            return True
        run = self._context.run
        return bool(run.loops.thread.deferral or run.loops.thread.loop or run.current())
