"""What `torch.compile` compiles more than once, and how long that takes."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any

from otel_ml._faults import contain
from otel_ml.adapters import evidence
from otel_ml.adapters.base import Patches
from otel_ml.adapters.imports import ImportWatcher
from otel_ml.adapters.pytorch import private
from otel_ml.store.notes import RECOMPILE

if TYPE_CHECKING:
    from otel_ml.adapters.pytorch.context import Context

_RESUMED = re.compile(r"^torch_dynamo_resume_in_(.+)_at_\d+$")
_TENSOR = re.compile(r"tensor '(.+?)' (\w+) mismatch")
_VARIABLE = re.compile(r"(?:\d+/\d+: )?(?:\w+\()*([A-Za-z_][\w.]*)")


class Recompiles:
    def __init__(self, context: Context, patches: Patches) -> None:
        self._context, self._patches = context, patches

    def instrument(self) -> None:
        """Importing Dynamo takes seconds, so that is left to the program."""
        watcher = ImportWatcher()
        self._patches.on_undo(watcher.stop)
        watcher.when_imported(private.COMPILER_MODULE, self._patch)

    def _patch(self) -> None:
        if (found := private.frame_compiler()) is not None:
            self._patches.replace(*found, self._timed(getattr(*found)))

    def _timed(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            start, failure = time.perf_counter(), None
            try:
                return original(*args, **kwargs)
            except Exception as error:
                failure = error
                raise
            finally:
                try:
                    self._compiled(args, kwargs, time.perf_counter() - start, failure)
                except Exception as error:
                    contain(error, "watching torch.compile")
                del failure  # Its traceback holds this frame.

        return timed

    def _compiled(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], seconds: float, error: Exception | None
    ) -> None:
        context = self._context
        code, count, reason, gave_up = private.compilation(args, kwargs, error)
        if count < 2 or not self._patches.active or not context.run.recorder.awake:
            return
        data = {"compiler": "torch.compile", "function": _name(code), "count": count, "seconds": seconds}
        data |= {"reason": plain} if (plain := _without_values(reason)) else {}
        data |= {"gave_up": True} if gave_up else {}
        if (loop := context.loop()) is not None and loop.latest is not None:
            loop.latest.note(RECOMPILE, **data)
        elif (place := evidence.upcoming_step(context.run)) is not None:
            context.run.recorder.note(RECOMPILE, data, *place)


def _name(code: CodeType) -> str:
    """What follows a graph break is compiled as a function of its own."""
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return _RESUMED.sub(r"\1", name)


def _without_values(reason: str) -> str | None:
    """A failed guard quotes the program's arguments, which are not ours to record."""
    if tensor := _TENSOR.search(reason):
        return f"the {tensor[2]} of `{tensor[1].partition('[')[0]}` changed"
    if "GLOBAL_STATE" in reason:
        return "a global mode, such as `no_grad` or autocast, changed"
    variable = _VARIABLE.match(reason)
    return f"`{variable[1]}` changed" if variable and not reason.startswith("Unable") else None
