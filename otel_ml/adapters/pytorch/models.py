"""Which modules are models, which model each belongs to, and what its tensors are called.

Nothing here keeps a module alive or is stored on one, so models are freed, copied and pickled as before.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.nn import Module

from otel_ml.adapters.pytorch import private
from otel_ml.adapters.pytorch.replicas import Replicas

Value = TypeVar("Value")
Named = list[tuple[str, torch.Tensor]]

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_BARE_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)


class ByIdentity(Generic[Value]):
    """A weak dictionary that never calls its keys' `__eq__` or `__hash__`, which users override."""

    def __init__(self, on_death: Callable[[Value], None] = lambda value: None) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}
        self._on_death = on_death

    def get(self, key: object) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def set(self, key: object, value: Value) -> Value:
        entries, on_death, identity = self._entries, self._on_death, id(key)

        def forget(_: object) -> None:
            if (last := entries.pop(identity, None)) is not None:
                on_death(last[1])

        known = entries.get(identity)
        reference = known[0] if known is not None and known[0]() is key else weakref.ref(key, forget)
        entries[identity] = reference, value
        return value

    def discard(self, key: object) -> None:
        self._entries.pop(id(key), None)

    def items(self) -> list[tuple[Any, Value]]:
        return [(key, value) for ref, value in self._entries.copy().values() if (key := ref()) is not None]


def unwrapped(module: Module) -> Module:
    while (
        inner := module.module if isinstance(module, _PARALLEL) else private.wrapped_inside(module)
    ) is not None:
        module = inner
    return module


def is_loss(module: Module) -> bool:
    name = type(module).__name__
    return private.is_loss(module) or name.endswith(("Loss", "Criterion"))


def takes_time_first(module: Module) -> bool:
    return isinstance(module, (torch.nn.RNNBase, torch.nn.MultiheadAttention)) and not module.batch_first


def has_weights(module: Module) -> bool:
    if next(module.parameters(), None) is not None:
        return True
    return isinstance(module, torch.jit.ScriptModule) or private.has_packed_weights(module)


class Models:
    def __init__(self, optimizers: ByIdentity[Any]) -> None:
        self._optimizers = optimizers
        self._labels: ByIdentity[str] = ByIdentity()
        self._watched: ByIdentity[bool] = ByIdentity()
        self._parents: ByIdentity[weakref.ref[Module]] = ByIdentity()
        self._owners: ByIdentity[bool] = ByIdentity()  # Modules that were seen to get a parameter.
        self._wholes: ByIdentity[weakref.ref[Module]] = ByIdentity()
        self._layer_owners: dict[str, str] = {}
        self.replicas = Replicas()

    def note_child(self, parent: Module, child: Module | None) -> None:
        """From PyTorch's registration hook. It finds the model when only its parts are seen to be called."""
        self.replicas.note(parent)
        if child is not None and self._parent(child) is None:
            self._parents.set(child, weakref.ref(parent))

    def note_parameter(self, owner: Module, parameter: object) -> None:
        self._owners.set(owner, True)

    def watch(self, module: Module, name: str | None) -> None:
        module = self._unwrapped(module)
        self._watched.set(module, True)
        self._wholes = ByIdentity()
        if name is not None:
            self._labels.set(module, name)
        self.label(module)

    def forget_parts(self, module: Module) -> None:
        """A trial call of one must not name the model, least of all on some ranks only."""
        for part in list(unwrapped(module).modules())[1:]:
            if not self._watched.get(part):
                self._labels.discard(part)
        self._wholes = ByIdentity()

    def watched(self) -> list[Module]:
        return [module for module, _ in self._watched.items()]

    def whole(self, module: Module) -> Module:
        """The model that `module` is, or is part of."""
        known = self._wholes.get(module)
        whole = known() if known is not None else None
        if whole is None:
            whole = self._find_whole(self._unwrapped(module))
            self._wholes.set(module, weakref.ref(whole))
        return whole

    def label(self, whole: Module) -> str:
        """Its class's name. A second model of the same class, while the first lives, is `Net#2`."""
        label = self._labels.get(whole)
        if label is None:
            for trained in self._trained_twins(whole):
                self.label(trained)
            taken = {label for _, label in self._labels.items()}
            name = _class_name(whole)
            candidates = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
            label = self._labels.set(whole, next(each for each in candidates if each not in taken))
        return label

    def parameters(self, modules: Iterable[Module]) -> Named:
        """Of the models that these modules belong to, by smdebug's names. A shared parameter comes once."""
        named: dict[int, tuple[str, torch.Tensor]] = {}
        for whole in {id(whole): whole for whole in map(self.whole, modules)}.values():
            label = self.label(whole)
            for path, parameter in whole.named_parameters():
                named.setdefault(id(parameter), (f"{label}_{_plain(path)}", parameter))
        return list(named.values())

    def optimized_by(self, optimizer: torch.optim.Optimizer) -> Named:
        """A tensor that belongs to no model that we know is named by its place in the optimizer."""
        wanted = [each for group in optimizer.param_groups for each in group["params"]]
        names = {id(each): name for name, each in self.parameters(whole for whole, _ in self._labels.items())}
        if unknown := {id(each) for each in wanted} - names.keys():
            # A layer is seldom a model by itself, even if it has all of its model's parameters.
            owners = [next(iter(self._ancestors(owner)), owner) for owner in self._owners_of(unknown)]
            names |= {id(each): name for name, each in self.parameters(owners)}
        kind = type(optimizer).__name__
        return [(names.get(id(each)) or f"{kind}_param_{index}", each) for index, each in enumerate(wanted)]

    def layer_names(self, module: Module) -> dict[int, str]:
        """smdebug's names for a model's modules: the class's for the whole, and its path for each part."""
        whole = self.whole(module)
        label = self.label(whole)
        names = {}
        for path, layer in whole.named_modules():
            name = _plain(path)
            if name and self._layer_owners.setdefault(name, label) != label:
                name = f"{label}_{name}"
            names[id(layer)] = name or label
        return names | {id(module): names.get(id(unwrapped(module)), label)}

    def _unwrapped(self, module: Module) -> Module:
        """Noting on the way a DistributedDataParallel that is older than our hooks."""
        inner = private.compiled_inside(module)
        self.replicas.note(module if inner is None else inner)
        return unwrapped(module)

    def _trained_twins(self, whole: Module) -> list[Module]:
        """They get the first names, even if a teacher or a target network of their class runs first."""
        groups = (group for optimizer, _ in self._optimizers.items() for group in optimizer.param_groups)
        optimized = {id(each) for group in groups for each in group["params"]}
        if not optimized or not optimized.isdisjoint(map(id, whole.parameters())):
            return []
        twins = (m for owner in self._owners_of(optimized) for m in (owner, *self._ancestors(owner)))
        return [m for m in twins if type(m) is type(whole) and self.whole(m) is m]

    def _owners_of(self, parameters: set[int]) -> list[Module]:
        return [m for m, _ in self._owners.items() if not parameters.isdisjoint(map(id, m.parameters(False)))]

    def _find_whole(self, module: Module) -> Module:
        own = set(map(id, module.parameters()))

        def containing(candidates: Iterable[Module]) -> Iterator[Module]:
            """By its parameters, so that a slice of a Sequential is part of it too."""
            return (each for each in candidates if own and own <= set(map(id, each.parameters())))

        if (watched := next(containing(self.watched()), None)) is not None:
            return watched
        known = [whole for whole, _ in self._labels.items()]
        candidates = [*containing(known), module, *containing(self._ancestors(module))]
        # The smallest that has all the parameters: a wrapper adds none, and so does not give the name.
        return max(candidates, key=lambda each: sum(1 for _ in each.parameters()))

    def _ancestors(self, module: Module) -> list[Module]:
        ancestors: list[Module] = []
        while (parent := self._parent(module)) is not None and not any(parent is each for each in ancestors):
            ancestors.append(module := parent)
        return [each for each in ancestors if type(each) not in _BARE_CONTAINERS and unwrapped(each) is each]

    def _parent(self, module: Module) -> Module | None:
        parent = self._parents.get(module)
        return parent() if parent is not None else None


def _class_name(module: Module) -> str:
    """The one that the user wrote, where PyTorch has put a class of its own in its place."""
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", "ScriptModule"))
    kind = getattr(type(module), "cls_to_become", None) or type(module)
    for base in kind.__bases__:
        if kind.__name__ in (f"FSDP{base.__name__}", f"Parametrized{base.__name__}"):
            return str(base.__name__)
    return str(kind.__name__)


def _plain(path: str) -> str:
    if not path.startswith("_") and "._" not in path:
        return path
    return ".".join(part for part in path.split(".") if part not in private.WRAPPER_NAMES)
