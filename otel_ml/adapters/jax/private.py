"""What is used of JAX's private API. It does not import JAX."""

from __future__ import annotations

import sys
from typing import Any


def has_computed() -> bool:
    """Whether the program has used JAX, and not only imported it. At exit, its backends are gone already."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "_backends", None) or getattr(bridge, "_plugins_registered", False))


def profiler_module() -> Any:
    return sys.modules.get("jax._src.profiler")


def profiler_state() -> Any:
    return getattr(profiler_module(), "_profile_state", None)
