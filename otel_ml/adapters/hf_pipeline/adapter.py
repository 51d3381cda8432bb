"""Times a Hugging Face pipeline's calls, and the preprocess, forward and postprocess inside them."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from otel_ml.adapters.base import BaseAdapter
from otel_ml.adapters.hf_pipeline.chunks import Chunking
from otel_ml.adapters.stages.guards import Guard, Timing, first_of
from otel_ml.adapters.stages.hooks import Hooks
from otel_ml.recording.components import Call, Component, Stream, current
from otel_ml.recording.components.scopes import batch_size
from otel_ml.recording.run import Run

_STAGES = ("preprocess", "forward", "postprocess")
_component = lru_cache(maxsize=256)(Component)


class Serving:
    """One call of a pipeline. With a lazy input, it goes on until the iterator that it returned runs out."""

    def __init__(self, pipeline: Any, size: int | None) -> None:
        self.pipeline, self.size = pipeline, size
        self.stream = Stream(_component(type(pipeline).__name__), None, size, pipeline)
        self.lazy = False
        self.ended_by: type[BaseException] | None = None


# The call that the code is in, and whether it is in one of that call's stages.
_place: ContextVar[tuple[Serving | None, bool]] = ContextVar("otel_ml_hf_pipeline", default=(None, False))


class PipelineAdapter(BaseAdapter):
    def __init__(self, run: Run, module: str) -> None:
        super().__init__(run, module)
        self._base = sys.modules[module]
        self.iterator_class = getattr(self._base, "PipelineIterator", None)
        self.lazy_calls: weakref.WeakKeyDictionary[Any, Serving] = weakref.WeakKeyDictionary()
        self._first_kinds: dict[str, str] = {}

    def instrument(self) -> None:
        hooks = Hooks(self.patches, lambda _: True, self._choose)
        hooks.add_family(self._base.Pipeline, ("__call__", *_STAGES))
        if self.iterator_class is None:
            self.missing("PipelineIterator", "the stages of a lazy input are not timed")
            return
        turns = Hooks(self.patches, self.lazy_calls.__contains__, self._choose_turn)
        turns.add(self.iterator_class, ("__iter__", "__next__"))
        self.patches.on_undo(self._close_lazy_calls)

    def _choose(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> Guard | None:
        pipeline, (serving, in_stage) = args[0], _place.get()
        inside = serving is not None and serving.pipeline is pipeline
        if method == "__call__":
            if serving is not None and inside:
                return None if in_stage else _Calling(self, serving, outermost=False)
            return _Calling(self, Serving(pipeline, batch_size(tuple(args[1:2]), kwargs)), outermost=True)
        # There is no open call in a loader's worker process, which would be a new writer at every call.
        if not inside or in_stage or (call := current()) is None:
            return None
        component = _component(self._name(method, pipeline, call))
        if method == "preprocess" and isinstance(pipeline, getattr(self._base, "ChunkPipeline", ())):
            return Chunking(component, call, lambda: Guard(_place, (serving, True)))
        batch = _tensor_in(first_of(args, kwargs, 1)) if method == "forward" and call.kept else None
        return Timing(_place, (serving, True), component, None, batch)

    def _choose_turn(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> Guard | None:
        serving = self.lazy_calls.get(args[0])
        if serving is None or _place.get()[0] is serving:
            return None
        if serving.ended_by is not None:
            if serving.ended_by is StopIteration and method == "__next__":
                return None
            # The program goes on after a bad input, or goes through a dataset again.
            serving = self.lazy_calls[args[0]] = Serving(serving.pipeline, serving.size)
        return _Turn(serving, yields=method == "__next__")

    def _name(self, stage: str, pipeline: Any, call: Call) -> str:
        """Where one component uses several kinds of pipeline, the later ones' stages say whose they are."""
        kind = type(pipeline).__name__
        return (
            stage if self._first_kinds.setdefault(call.series.pipeline, kind) == kind else f"{stage}[{kind}]"
        )

    def _close_lazy_calls(self) -> None:
        for serving in list(self.lazy_calls.values()):
            serving.stream.close()


class _Calling(Guard):
    """Around `__call__`. A subclass's and the base class's that it goes on to are one call."""

    def __init__(self, adapter: PipelineAdapter, serving: Serving, outermost: bool) -> None:
        super().__init__(_place, (serving, False), serving.stream if outermost else None)
        self._adapter, self._serving, self._ends = adapter, serving, outermost

    def returned(self, result: Any) -> Any:
        if isinstance(result, self._adapter.iterator_class or ()):
            self._adapter.lazy_calls[result], self._serving.lazy = self._serving, True
        if self._serving.lazy and isinstance(result, Iterator):
            self._ends = False
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._ends:
            self._serving.stream.close()


class _Turn(Guard):
    """Around one `iter` or `next` of a lazy call's iterator."""

    def __init__(self, serving: Serving, yields: bool) -> None:
        super().__init__(_place, (serving, False), serving.stream)
        self._serving, self._yields = serving, yields

    def returned(self, result: Any) -> Any:
        if self._yields:
            self._serving.stream.yielded()
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._serving.ended_by = error[0]


def _tensor_in(inputs: Any) -> Any:
    """A batch for the model holds flags and text beside its tensors."""
    values = inputs.values() if isinstance(inputs, Mapping) else (inputs,)
    return next((each for each in values if hasattr(type(each), "shape")), None)
