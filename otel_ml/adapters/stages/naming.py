"""Name a pipeline's stages after their classes, and keep two of one class apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

Path = tuple[str, ...]  # The steps that lead from the outermost pipeline to a stage.


@lru_cache(maxsize=256)
def names_of(stages: tuple[tuple[Path, str], ...]) -> Mapping[Path, str]:
    """From each stage's path and class, its name: `PCA`, or `PCA[step]` beside another.

    One that is less deeply nested than all its namesakes keeps the plain name.
    """
    namesakes: dict[str, list[Path]] = defaultdict(list)
    for path, kind in stages:
        namesakes[kind].append(path)
    names = {}
    for kind, paths in namesakes.items():
        paths.sort(key=len)
        if len(paths) == 1 or len(paths[0]) < len(paths[1]):
            names[paths.pop(0)] = kind
        names.update({path: f"{kind}[{mark}]" for path, mark in zip(paths, _marks(paths), strict=True)})
    return names


def _marks(paths: list[Path]) -> list[str]:
    """The innermost step in which they all differ, or else their whole paths."""
    for steps in zip(*map(reversed, paths), strict=False):
        # A position says nothing without the steps that lead to it.
        if len(set(steps)) == len(paths) and not any(step.isdigit() for step in steps):
            return list(steps)
    return [".".join(path) for path in paths]
