"""An adapter for a trainer, which it hears from through patches or else through a callback."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any

from otel_ml.adapters.base import BaseAdapter, Patches
from otel_ml.adapters.pytorch.private import hide_from_dynamo, tracing
from otel_ml.adapters.pytorch.wrapping import Begin, End, unseen
from otel_ml.adapters.trainers.tensors import Tensors
from otel_ml.recording.run import Run


class TrainerAdapter(BaseAdapter):
    def __init__(self, run: Run, module: str) -> None:
        super().__init__(run, module)
        self.automatic = False  # It hears every event through a patch, so a callback has nothing to add.
        self.timed: set[int] = set()  # The phases that its patches measure.
        self._absent: list[tuple[str, str]] = []
        self._last_heard: tuple[str, int] = ("", 0)

    @cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.run)

    def wrap(self, owner: Any, name: str, begin: Begin, effect: str | None = None) -> bool:
        """False if it is not there. Then `effect` is what `warn_on_use` says."""
        if not callable(original := getattr(owner, name, None)):
            if effect is not None:
                self._absent.append((name, effect))
            return False
        self.patches.replace(owner, name, _reporting(original, begin, self.patches))
        return True

    def warn_on_use(self, trainer_class: type) -> None:
        """Of what `wrap` did not find. Many programs import a trainer's package and never make one."""

        def warn(args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
            for name, effect in self._absent:
                self.missing(name, effect)
            return None

        if self._absent:
            self.wrap(trainer_class, "__init__", warn)

    def listens_to(self, callback: object, event: str) -> bool:
        """Not if a patch has reported this event, or another callback of ours just did."""
        last_event, last_callback = self._last_heard
        if self.automatic or (event == last_event and id(callback) != last_callback):
            return False
        self._last_heard = event, id(callback)
        return True


def _reporting(original: Callable[..., Any], begin: Begin, patches: Patches) -> Callable[..., Any]:
    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        end = None if tracing() or not patches.active else unseen(begin, args, kwargs)
        if end is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if patches.active:
                unseen(end, None, error)
            raise
        if patches.active:  # The call may have ended the run, or forked.
            unseen(end, result, None)
        return result

    hide_from_dynamo(wrapper, callees_too=False)
    return wrapper
