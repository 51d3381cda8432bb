"""What is known of each chainer, kept beside it so that it pickles as before, and its components' names."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

from otel_ml._faults import warn_once
from otel_ml.adapters import startup
from otel_ml.adapters.deeppavlov import private
from otel_ml.adapters.deeppavlov.configs import Config, Profiling
from otel_ml.adapters.stages.naming import Path, names_of
from otel_ml.settings import SettingError, enabled

Layout = tuple[list[str], Mapping[Path, str]]

_MOST_LAYOUTS = 8
_BY_HAND = Config(None, None, ())
_UNSEEN = Config(None, None, ())

# These outlive a run: a server builds its model, and then forks.
_configs: weakref.WeakKeyDictionary[Any, Config] = weakref.WeakKeyDictionary()
_owners: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_layouts: weakref.WeakKeyDictionary[Any, dict[object, Layout]] = weakref.WeakKeyDictionary()


def is_chainer(value: object) -> bool:
    return sys.modules[private.CHAINER].Chainer in type(value).__mro__


def made(chainer: Any, caller: FrameType) -> None:
    if (owner := private.owner_in(caller)) is not None:
        _owners[chainer] = weakref.ref(owner)
    else:
        _configs[chainer] = private.config_in(caller) or _BY_HAND


def watch(chainer: Any, name: str | None) -> None:
    config = config_of(chainer)
    _configs[chainer] = Config(name or config.name, config.profiling or Profiling(), config.steps)
    _layouts.pop(chainer, None)


def config_of(chainer: Any) -> Config:
    return _configs.get(chainer, _UNSEEN)


def owner_of(chainer: Any) -> Any:
    """The chainer that the program knows."""
    reference = _owners.get(chainer)
    owner = None if reference is None else reference()
    return chainer if owner is None else owner


def name_of(chainer: Any) -> str:
    return config_of(chainer).name or type(chainer).__name__


def all_are_profiled() -> bool:
    with suppress(SettingError):
        return startup.switched_on or enabled()
    return False


def default_profiling(chainer: Any, for_all: bool) -> Profiling | None:
    """Where neither its config nor that of a model around it asks for any."""
    config = config_of(chainer)
    if for_all or config is _BY_HAND:
        return Profiling()
    if config is _UNSEEN:
        warn_once(
            "unseen chainer",
            "a DeepPavlov model gets no histogram, since it was not built from its config after "
            "otel_ml.init(): call that first, or otel_ml.watch(model)",
        )
    return None


def steps_of(chainer: Any, count: int) -> list[str]:
    """The first components' ids. One that has none goes by its position, as in `model[2]`."""
    ids: list[str | None] = [name for name, _ in config_of(chainer).steps[:count]]
    if len(ids) < count:
        known = private.ids_of(chainer)
        ids += [known.get(id(entry[2])) for entry in chainer.train_pipe[len(ids) : count]]
        ids += [None] * (count - len(ids))
    return [name if name and ids.index(name) == index else str(index) for index, name in enumerate(ids)]


def names_in(chainer: Any, upcoming: Any = None) -> Mapping[Path, str]:
    """`upcoming` is being fitted, and will then be appended."""
    return names_of((((), name_of(chainer)), *_tree(chainer, (), upcoming)))


def layout(chainer: Any, pipe: list[Any]) -> Layout:
    """The steps of one of its two pipes, and the names in its model. Found again when either has changed."""
    owner = owner_of(chainer)
    key = (len(owner.train_pipe), *map(id, pipe), *[type(entry[2]) for entry in pipe])
    known = _layouts.get(chainer)
    if known is None or len(known) > _MOST_LAYOUTS:
        known = _layouts[chainer] = {}
    if (found := known.get(key)) is None:
        found = known[key] = _steps_in(pipe, chainer.train_pipe, owner), names_in(owner)
    return found


def _steps_in(pipe: list[Any], whole: list[Any], owner: Any) -> list[str]:
    """The pipe for inference lacks some steps of the `whole` one, which gives the positions."""
    left = list(zip(steps_of(owner, len(whole)), whole, strict=True))
    steps = []
    for _, outputs, component in pipe:
        same = (
            index for index, (_, entry) in enumerate(left) if entry[2] is component and entry[1] == outputs
        )
        steps.append("" if (index := next(same, None)) is None else left.pop(index)[0])
    return steps


def kind_of(component: Any) -> str:
    """A component may be a plain function."""
    kind = type(component).__name__
    is_function = kind in ("function", "method", "builtin_function_or_method")
    return str(component.__name__) if is_function else kind


def _tree(chainer: Any, path: Path, upcoming: Any = None) -> Iterator[tuple[Path, str]]:
    built = [entry[2] for entry in chainer.train_pipe] + ([] if upcoming is None else [upcoming])
    planned = [class_name for _, class_name in config_of(chainer).steps]
    steps = steps_of(chainer, max(len(built), len(planned)))
    for step, component in zip(steps, built, strict=False):
        yield (*path, step), kind_of(component)
        if is_chainer(component):
            yield from _tree(component, (*path, step))
    # A trainer calls the first of two namesakes before it has built the second.
    for index in range(len(built), len(planned)):
        if planned[index] is not None and (first := planned.index(planned[index])) < len(built):
            yield (*path, steps[index]), kind_of(built[first])
