"""What the frameworks know of this process's place in its job."""

from __future__ import annotations

import os
import sys
from typing import Any

from otel_ml.store.launch import Hints


def hints() -> Hints:
    """Imports nothing, and asks no other process."""
    distributed: Any = sys.modules.get("torch.distributed")
    # While it is being imported, and in a build without it, the function is missing.
    if not (hasattr(distributed, "get_world_size") and distributed.is_initialized()):
        return Hints(None, _brood())
    return Hints((distributed.get_rank(), distributed.get_world_size()), _brood())


def _brood() -> int | None:
    """In a process from torch's `spawn`, the number among its parent's children of the first of that call."""
    try:
        process = sys.modules["multiprocessing"].current_process()
        in_order = os.environ.get("TORCH_MP_PARALLEL_START", "0") == "0"
        if in_order and process._target.__module__ == "torch.multiprocessing.spawn":
            return int(process._identity[-1] - process._args[1])
    except (LookupError, AttributeError, TypeError):
        pass
    return None
