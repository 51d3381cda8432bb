"""Patch a class so that only chosen instances notice. Every other one gets the very method it got before."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from types import MethodType
from typing import Any

from otel_ml._faults import contain
from otel_ml.adapters.base import Patches
from otel_ml.adapters.stages.guards import Guarded, StandIn


class Hooks:
    """Guards methods of the instances that are `wanted` at the moment when the method is looked up.

    `choose` is given the method's name, and then a call's arguments, which begin with the instance.
    """

    def __init__(self, patches: Patches, wanted: Callable[[Any], bool], choose: Callable[..., Any]) -> None:
        self.patches, self.wanted, self.choose = patches, wanted, choose
        self._placed: dict[tuple[type, tuple[str, ...]], list[tuple[Any, str, Hook]]] = {}

    def add(self, kind: type, names: tuple[str, ...]) -> None:
        """Hook those of the methods that `kind` has, where they are defined. Cheap to repeat."""
        placed = self._placed.get((kind, names))
        if placed is not None:
            # Unpickling a class by value, as joblib does with a script's own, overwrites its methods.
            for attributes, name, hook in placed:
                if attributes.get(name) is not hook:
                    break
            else:
                return
        self._placed[kind, names] = list(self._place(kind, names))

    def add_family(self, base: type, names: tuple[str, ...], only: Callable[[type], object] = bool) -> None:
        """Also in its subclasses, both those that exist and those yet to be defined."""
        own = vars(base).get("__init_subclass__")

        def init_subclass(kind: Any, /, **options: Any) -> None:
            (own.__get__(None, kind) if own else super(base, kind).__init_subclass__)(**options)  # type: ignore[arg-type]
            try:
                if only(kind):
                    self.add(kind, names)
            except Exception as error:
                contain(error, "instrumenting a pipeline's class")

        self.patches.replace(base, "__init_subclass__", classmethod(init_subclass))
        family = [base]
        for kind in family:
            family += kind.__subclasses__()
            if only(kind):
                self.add(kind, names)

    def _place(self, kind: type, names: tuple[str, ...]) -> Iterable[tuple[Any, str, Hook]]:
        for name in names:
            owner = next((each for each in kind.__mro__ if name in vars(each)), None)
            if owner is None or not self.patches.active:
                continue
            found = vars(owner)[name]
            if not (isinstance(found, Hook) and found.hooks is self):
                if not _is_method(found):
                    continue
                with suppress(TypeError, AttributeError):  # A compiled class is closed to us.
                    self.patches.replace(owner, name, Hook(found, name, self))
            yield vars(owner), name, vars(owner)[name]


class Hook(StandIn):
    """The original's own `__get__` still runs, so a method that is only sometimes there stays so."""

    def __init__(self, original: Any, name: str, hooks: Hooks) -> None:
        self.__wrapped__ = self.hooked_method = original
        self.hooks = hooks
        self._choose = partial(hooks.choose, name)
        self._guarded: Guarded | None = None

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        method = self.__wrapped__.__get__(instance, kind)
        if instance is None or not self.hooks.patches.active or not self.hooks.wanted(instance):
            return method
        if type(method) is not MethodType or method.__self__ is not instance:
            return Guarded(method, lambda args, kwargs: self._choose([instance, *args], kwargs))
        guarded = self._guarded
        if guarded is None or guarded.__wrapped__ is not method.__func__:
            guarded = self._guarded = Guarded(method.__func__, self._choose)
            guarded.__doc__, guarded.__module__ = method.__doc__, getattr(method, "__module__", "")
        return MethodType(guarded, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def _is_method(attribute: object) -> bool:
    kind = type(attribute)
    return hasattr(kind, "__get__") and not hasattr(kind, "__set__") and kind is not cached_property
