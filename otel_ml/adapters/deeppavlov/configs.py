"""What a model's config says about it: its name, its steps and `metadata.profiling`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from otel_ml._faults import warn_once
from otel_ml.recording.components import DURATION, checked_buckets, checked_histogram

_KEY = "metadata.profiling"


class Profiling(NamedTuple):
    histogram: str = DURATION
    buckets: tuple[float, ...] | None = None


class Config(NamedTuple):
    name: str | None
    profiling: Profiling | None
    steps: tuple[tuple[str | None, str | None], ...]  # The `id` and `class_name` of each part that is called.


class Section(dict[str, Any]):
    """A config's `chainer`. Trainers pass on only this part, so it has to remember the rest."""

    config: Config

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def mark(given: Any, parsed: dict[str, Any]) -> None:
    """`parsed` is DeepPavlov's own copy of `given`, which is a path or a dict."""
    if not isinstance(parsed.get("chainer"), dict):
        return
    earlier = given.get("chainer") if isinstance(given, Mapping) else None
    parsed["chainer"] = section = Section(parsed["chainer"])
    section.config = earlier.config if isinstance(earlier, Section) else _read(given, parsed)


def _read(given: Any, parsed: dict[str, Any]) -> Config:
    name = Path(given).name.removesuffix(".json") if isinstance(given, str | os.PathLike) else None
    profiling = _profiling(parsed.get("metadata", {}).get("profiling"))
    if not name and profiling is not None and profiling.histogram != DURATION:
        name = profiling.histogram
    pipe = parsed["chainer"].get("pipe")
    parts = [part for part in pipe if isinstance(part, Mapping)] if isinstance(pipe, list) else []
    kinds = {_text(part["id"]): part.get("class_name") for part in parts if part.get("id") is not None}
    steps = tuple(
        (_text(part.get("id")), _text(part.get("class_name") or kinds.get(_text(part.get("ref")))))
        for part in parts
        if "in" in part
    )
    return Config(name, profiling, steps)


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _profiling(value: Any) -> Profiling | None:
    """Whatever is wrong gets its default, and one warning."""
    if value is None or isinstance(value, bool):
        return Profiling() if value else None
    problems: list[str] = []

    def checked(key: str, check: Callable[[Any, str], Any]) -> Any:
        try:
            return None if value.get(key) is None else check(value[key], f"{_KEY}.{key}")
        except ValueError as error:
            problems.append(str(error))
            return None

    if isinstance(value, Mapping):
        profiling = Profiling(
            checked("name", checked_histogram) or DURATION, checked("buckets", checked_buckets)
        )
        if unknown := [key for key in value if key not in ("name", "buckets")]:
            problems.append(f"{_KEY} takes name and buckets, not {unknown[0]!r:.80}")
    else:
        profiling = Profiling()
        problems.append(f"{_KEY} must be an object with a name and buckets, not {value!r:.80}")
    if problems:
        message = f"in a DeepPavlov config, {'; '.join(problems)}. The default is used instead"
        warn_once(message, message)
    return profiling
