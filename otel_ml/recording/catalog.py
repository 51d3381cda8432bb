"""The run's collections: which tensors belong where, and what is made of each, and when."""

from __future__ import annotations

import copy
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from otel_ml._faults import warn_once
from otel_ml.collections import (
    DEFAULT_PYTORCH_COLLECTIONS,
    PYTORCH_REGEXES,
    Collection,
    CollectionManager,
    ModeKeys,
    ReductionConfig,
    SaveConfigMode,
)
from otel_ml.collections import CollectionKeys as Keys
from otel_ml.collections.collection import has_histogram, is_reducible
from otel_ml.collections.reduction_config import reduction_names
from otel_ml.recording.lane import CHOSEN, RUN, Lane
from otel_ml.settings import Settings
from otel_ml.telemetry import instruments
from otel_ml.telemetry.step import OPTIMIZER_PREFIX, TRAIN
from otel_ml.tensors import jax_arrays

MAX_TENSORS = 100_000
MAX_COLLECTIONS = 1000
FROM_SUMMARY = ("min", "max", "mean", "std", "l2")  # The reductions that need no pass of their own.

_ALWAYS_RECORDED = {Keys.WEIGHTS, Keys.BIASES, Keys.GRADIENTS, Keys.LOSSES}
_KINDS = {Keys.WEIGHTS, Keys.BIASES, Keys.GRADIENTS, Keys.OPTIMIZER_VARIABLES}
_REST = "\0"  # Before a collection's name: the use of its own kind of tensors that its regexes leave out.
_MAX_APART = 64

# For each mode that a step may turn out to have, the schedules that would then pick it.
Look = Sequence[tuple[str, frozenset[str]]]


@dataclass(frozen=True, eq=False)
class Use:
    """What one collection does with its tensors."""

    key: str
    name: str
    instrument: instruments.Instrument
    schedules: dict[str, str]  # By mode.
    measured: bool  # It has metrics: no View drops it.
    histogram: bool
    filed: bool  # It goes into the event files.
    raw: bool
    shape: bool
    reductions: tuple[str, ...]
    from_summary: bool  # Its reductions are the default ones, over finite values.

    def due(self, look: Look) -> bool:
        return any(self.schedules[mode] in due for mode, due in look)


class Catalog:
    def __init__(self, settings: Settings, dropped: Callable[[instruments.Instrument], bool]) -> None:
        self._settings, self._dropped = settings, dropped
        self._manager = CollectionManager()
        self._uses: dict[str, Use] = {}
        self._patterns: list[Collection] = []  # Those whose members the user described.
        self._routes: dict[tuple[str, str | None], tuple[Use, ...]] = {}
        self._saved: dict[tuple[str, str | None], tuple[Use, ...]] = {}  # By what `save_tensor` was told.
        self._apart: list[str] = []
        self._lock = threading.RLock()
        self._changed = True
        self._recorded = set(_ALWAYS_RECORDED)

        chosen = {collection.name: copy.deepcopy(collection) for collection in settings.collections}
        if settings.include_regex:
            chosen.setdefault(Keys.DEFAULT, Collection(Keys.DEFAULT)).include(settings.include_regex)
        self._chosen = set(chosen)
        self._own_schedules = {name: copy.deepcopy(each.save_config) for name, each in chosen.items()}
        for name in (*sorted(DEFAULT_PYTORCH_COLLECTIONS), *chosen):
            if name not in self._uses:
                self._add(chosen.get(name) or Collection(name))
        self.wants_activations = bool(
            self._patterns or self._chosen & {Keys.INPUTS, Keys.OUTPUTS, Keys.LAYERS}
        )
        self.wants_optimizer = bool(self._patterns or Keys.OPTIMIZER_VARIABLES in self._chosen)

    def lane(self, mode: str, ranks: int = 1) -> Lane:
        run_wide = self._settings.save_config.for_mode(mode) if self._settings.save_config else None
        schedules: dict[str, SaveConfigMode | None] = {RUN: run_wide}
        for use in list(self._uses.values()):
            key = use.schedules[mode]
            own = self._own_schedules.get(key)
            schedules.setdefault(key, own.for_mode(mode) if own else None)
        return Lane(mode, schedules, fingerprinted=ranks > 1 and mode == TRAIN)

    def include(
        self,
        names: Iterable[str],
        recorded: Iterable[str] = (),
        regexes: Mapping[str, list[str]] | None = None,
    ) -> None:
        """Add a framework's default collections. Those in `recorded` need not be chosen to be filled.

        `regexes` replace PyTorch's in the collections file, by which readers find members.
        """
        with self._lock:
            self._recorded.update(recorded)
            for name in sorted({*names, *self._recorded} - self._uses.keys()):
                self._add(Collection(name))
            for name, own in (regexes or {}).items():
                if not self._is_described(name):
                    self._manager.collections[name].include_regex = own
            self._changed = True

    def is_chosen(self, name: str) -> bool:
        return name in self._chosen

    def route(self, name: str, home: str) -> tuple[Use, ...]:
        """The collections of a tensor that an adapter found. `home` says what kind of tensor it is."""
        route = self._routes.get((name, home))
        if route is None:
            route = self._remember((name, home), [home] if self._takes_all(home) else [])
        return route

    def route_by_hand(self, name: str, collection: str | None) -> tuple[Use, ...]:
        """The collections of a tensor that the user saved. It always has one."""
        key = name, None if collection is None else f"\0{collection}"
        route = self._routes.get(key)
        if route is None:
            with self._lock:
                if collection is not None and collection not in self._uses:
                    if len(self._uses) >= MAX_COLLECTIONS:
                        warn_once(
                            "collections", f"there are over {MAX_COLLECTIONS} collections; no more are made"
                        )
                        return ()
                    self._add(Collection(collection))
                route = self._remember(key, [] if collection else self._found_by_any_regex(name), collection)
        return route

    def route_leaves(
        self, name: str, collection: str | None, leaves: Iterable[str]
    ) -> dict[str, tuple[Use, ...]]:
        """`route_by_hand` for each of the arrays that the user saved together, under `name`."""
        routes = {leaf: self.route_by_hand(leaf, collection) for leaf in leaves}
        if collection not in (None, Keys.WEIGHTS, Keys.BIASES) and routes and name not in routes:
            self.keep_apart(f"{name}/")
        if routes and (len(self._saved) < MAX_TENSORS or (name, collection) in self._saved):
            uses = dict.fromkeys(use for route in routes.values() for use in route)
            self._saved[name, collection] = tuple(uses)
        return routes

    def knows(self, name: str, collection: str | None) -> bool:
        return (name, collection) in self._saved

    def is_worth_a_look(
        self, name: str, collection: str | None, look: Look, missed: Callable[[Use], bool]
    ) -> bool:
        """Whether any array saved under `name` may be wanted, judging by those that it held last time."""
        uses = self._saved.get((name, collection))
        if uses is None or any(due for _, due in look) or any(map(missed, uses)):
            return True
        return jax_arrays.is_transforming()  # Due or not, this may be the only call there is to warn of.

    def wants_any(self, names: Iterable[str], home: str, look: Look) -> bool:
        """Whether `route` would find any of them due. They may be many: none is remembered."""
        if self._takes_all(home) and self._uses[self._key_at_home(home)].due(look):
            return True
        due = [each for each in self._patterns if self._uses[each.name].due(look)]
        return bool(due) and any(each.matches(name) for name in names for each in due)

    def keep_apart(self, prefix: str) -> None:
        """Names that start so are no weights or biases, though readers' regexes would take them for such."""
        with self._lock:
            if prefix in self._apart or len(self._apart) >= _MAX_APART:
                return
            before = {name: self._regex_apart(name) for name in (Keys.WEIGHTS, Keys.BIASES)}
            self._apart.append(prefix)
            for name, regex in before.items():
                collection = self._manager.collections[name]
                collection.include_regex = [
                    self._regex_apart(name) if each == regex else each for each in collection.include_regex
                ]
            self._changed = True

    def use(self, key: str) -> Use:
        return self._uses[key]

    def sees_every_gradient(self, look: Look) -> bool:
        use = self._uses[Keys.GRADIENTS]
        return use.measured and use.due(look) and not self._is_described(Keys.GRADIENTS)

    def list_member(self, use: Use, name: str) -> None:
        """Only where it is filed: smdebug takes every listed name for a saved one."""
        members = self._manager.collections[use.name].tensor_names
        if use.filed and name not in members:
            with self._lock:
                members.add(name)
                self._changed = True
                if name.startswith(OPTIMIZER_PREFIX):
                    self.keep_apart(OPTIMIZER_PREFIX)

    def copy(self) -> CollectionManager:
        with self._lock:
            return CollectionManager.from_json(self._manager.to_json())

    def copy_if_changed(self) -> CollectionManager | None:
        with self._lock:
            changed, self._changed = self._changed, False
            return self.copy() if changed else None

    def _add(self, collection: Collection) -> None:
        name, chosen = collection.name, collection.name in self._chosen
        built_in = [".*"] if name == Keys.ALL and chosen else PYTORCH_REGEXES.get(name, [])
        if not collection.include_regex and not collection.tensor_names:
            collection.include_regex = built_in
        own_regex = collection.include_regex != PYTORCH_REGEXES.get(name, [])
        if own_regex or (collection.tensor_names and name not in _ALWAYS_RECORDED):
            self._patterns.append(copy.deepcopy(collection))
        if collection.save_config is None:
            collection.save_config = copy.deepcopy(self._settings.save_config)
        elif self._settings.save_config is not None:
            collection.save_config.merge_default_save_config(self._settings.save_config)
        if is_reducible(collection) and collection.reduction_config is None:
            collection.reduction_config = copy.deepcopy(self._settings.reduction_config)
        self._uses[name] = self._use_of(collection, name)
        if self._is_described(name):
            # For the tensors that are at home here but that the user's description leaves out.
            rest = Collection(name, save_histogram=collection.save_histogram)
            self._uses[_REST + name] = self._use_of(rest, _REST + name)
        self._manager.add(collection)
        self._changed = True

    def _is_described(self, name: str) -> bool:
        """Whether the user said which tensors are its members, by regexes or names."""
        return any(each.name == name for each in self._patterns)

    def _takes_all(self, home: str) -> bool:
        """Whether every tensor of this kind is recorded, whatever its name."""
        return home in self._recorded or (home in self._chosen and not self._is_described(home))

    def _key_at_home(self, home: str) -> str:
        """Of the use for a tensor of this kind that no description of the user's finds."""
        return _REST + home if self._is_described(home) else home

    def _use_of(self, collection: Collection, key: str) -> Use:
        name, chosen = collection.name, key in self._chosen
        config: ReductionConfig | None = collection.reduction_config if is_reducible(collection) else None
        instrument = instruments.of_collection(collection)
        measured = is_reducible(collection) and not self._dropped(instrument)
        filed = (
            chosen or name == Keys.LOSSES or (not self._chosen and (measured or not is_reducible(collection)))
        )
        whole = not is_reducible(collection) or (chosen and (config is None or config.save_raw_tensor))
        return Use(
            key=key,
            name=name,
            instrument=instrument,
            schedules={mode.name.lower(): self._schedule_of(key, mode, filed) for mode in ModeKeys},
            measured=measured,
            histogram=measured and has_histogram(collection),
            filed=filed,
            raw=filed and whole,
            shape=filed and (config is None or config.save_shape),
            reductions=reduction_names(config)
            if config
            else FROM_SUMMARY
            if is_reducible(collection)
            else (),
            from_summary=config is None,
        )

    def _schedule_of(self, name: str, mode: ModeKeys, filed: bool) -> str:
        own, run_wide = self._own_schedules.get(name), self._settings.save_config
        if own is not None and own.for_mode(mode) is not None:
            return name
        return CHOSEN if self._chosen and filed and not (run_wide and run_wide.for_mode(mode)) else RUN

    def _found_by_any_regex(self, name: str) -> list[str]:
        if any(each.matches(name) for each in self._patterns if each.name != Keys.ALL):
            return []
        built_in = [key for key in PYTORCH_REGEXES if self._manager.collections[key].matches(name)]
        return built_in or [Keys.DEFAULT]

    def _remember(
        self, key: tuple[str, str | None], homes: list[str], named: str | None = None
    ) -> tuple[Use, ...]:
        if len(self._routes) >= MAX_TENSORS:
            warn_once("tensors", f"there are over {MAX_TENSORS:,} tensor names; later ones are not recorded")
            return ()
        found = [each.name for each in self._patterns if each.matches(key[0])]
        if key[1] in _KINDS:  # A regex narrows these: a weight's gradient or momentum is still no weight.
            found = [name for name in found if name not in _KINDS or name == key[1]]
        members = [*filter(None, [named]), *found]
        rest = (self._key_at_home(home) for home in homes if home not in members)
        uses = (self._uses[each] for each in dict.fromkeys([*rest, *members]))
        route = self._routes[key] = tuple(use for use in uses if use.measured or use.filed)
        return route

    def _regex_apart(self, name: str) -> str:
        apart = "".join(f"{re.escape(prefix)}|" for prefix in self._apart)
        return PYTORCH_REGEXES[name][0].replace("(?!", f"(?!{apart}")
