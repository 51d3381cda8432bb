"""The callback that a user can hand to a Trainer. It has no state, so `trainer_state.json` gets none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers.trainer_callback import TrainerCallback

from otel_ml.adapters.base import at_work
from otel_ml.adapters.pytorch.wrapping import unseen
from otel_ml.adapters.transformers.progress import EVENTS, Event


class OtelMlCallback(TrainerCallback):
    pass


def _tell(callback: OtelMlCallback, event: Event) -> None:
    adapter: Any = at_work.get("transformers.trainer")
    if adapter is not None and adapter.listens_to(callback, event.name):
        adapter.progress.hear(event)


def _forwarding(name: str) -> Callable[..., None]:
    def method(self: OtelMlCallback, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        values = kwargs.get("logs") or kwargs.get("metrics") or {}
        unseen(_tell, self, Event(name, args, state, kwargs.get("model"), kwargs.get("optimizer"), values))

    return method


for _name in EVENTS:
    setattr(OtelMlCallback, _name, _forwarding(_name))
