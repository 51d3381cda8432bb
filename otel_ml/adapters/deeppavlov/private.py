"""What DeepPavlov does not promise to keep: where a chainer comes from, and what it holds."""

from __future__ import annotations

from types import FrameType
from typing import Any

from otel_ml.adapters.deeppavlov.configs import Config, Section

CHAINER = "deeppavlov.core.common.chainer"
COMPUTE = "_compute"  # All that a chainer computes goes through it, with the steps as `pipe`.
TRAINER = "deeppavlov.core.trainers.fit_trainer"
# Programs import `build_model` by name, perhaps before the run began. These look `parse_config` up each time.
PARSERS = ("deeppavlov.core.commands.infer", "deeppavlov.core.commands.train")


def config_in(caller: FrameType) -> Config | None:
    """Of the chainer that `caller` is making, which is told only the names of its inputs and outputs."""
    if not caller.f_globals.get("__name__", "").startswith("deeppavlov."):
        return None
    return next((each.config for each in caller.f_locals.values() if isinstance(each, Section)), None)


def owner_in(caller: FrameType) -> Any:
    """A chainer makes a second one of its first steps, to prepare its training batches."""
    made_by_chainer = caller.f_globals.get("__name__") == CHAINER and caller.f_code.co_name == "append"
    return caller.f_locals.get("self") if made_by_chainer else None


def ids_of(chainer: Any) -> dict[int, str]:
    """By each component's identity. Empty while a trainer builds the chainer."""
    return {id(component): str(name) for name, component in getattr(chainer, "_components_dict", {}).items()}


def chainer_of(trainer: Any) -> Any:
    return getattr(trainer, "_chainer", None)
