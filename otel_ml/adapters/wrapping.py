"""What adapters share to wrap a framework's functions, and to keep their own errors out of those calls."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from otel_ml._faults import contain, warn_once
from otel_ml.adapters.base import Patches
from otel_ml.recording.decorating import unconverted

Function = Callable[..., Any]


def containing(doing: str) -> Function:
    """Makes `safely(action, *arguments)`, which returns None after an error of ours, met while `doing`."""

    def safely(action: Function, *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            contain(error, doing)
            return None

    return safely


def wrap(patches: Patches, owner: Any, name: str, around: Function) -> None:
    """`around` takes the original, then its arguments. Where there is no original, this only warns."""
    if (original := getattr(owner, name, None)) is None:
        _say_missing(owner, name)
        return

    @unconverted
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if patches.active else original(*args, **kwargs)

    patches.replace(owner, name, wrapper)


def argument(
    args: Sequence[Any], kwargs: Mapping[str, Any], position: int, name: str, default: Any = None
) -> Any:
    """However it was passed, or `default`."""
    return args[position] if len(args) > position else kwargs.get(name, default)


def _say_missing(owner: Any, name: str) -> None:
    framework = getattr(owner, "__module__", owner.__name__).partition(".")[0]
    version = getattr(sys.modules.get(framework), "__version__", "(of unknown version)")
    what = f"`{owner.__name__}.{name}`"
    warn_once((framework, what), f"{framework} {version} has no {what}, so what it showed is not recorded")
