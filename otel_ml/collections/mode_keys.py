"""What a step is for."""

from __future__ import annotations

from enum import Enum


class ModeKeys(Enum):
    """The numbers are those in event files."""

    TRAIN = 1
    EVAL = 2
    PREDICT = 3
    GLOBAL = 4


modes = ModeKeys


def as_mode(mode: ModeKeys | str) -> ModeKeys:
    """Accept `modes.TRAIN` or `"train"`, in any letter case."""
    if isinstance(mode, ModeKeys):
        return mode
    found = ModeKeys.__members__.get(mode.strip().upper()) if isinstance(mode, str) else None
    if found is None:
        raise ValueError(f"mode must be train, eval, predict or global, not {mode!r}")
    return found
