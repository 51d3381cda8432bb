"""Dead and saturated units, on summarised steps.

Autograd keeps every activation for the backward pass, so those of functions such as `F.relu` are found in
the graph, with no hook. Activation modules are also looked at as they return, because the graph does not
show what is checkpointed, or changed in place through a view.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from otel_ml.adapters import evidence
from otel_ml.adapters.pytorch import graphs, private
from otel_ml.adapters.pytorch.evidence.layers import Call, Calls
from otel_ml.store.notes import UNITS
from otel_ml.telemetry.step import Step
from otel_ml.tensors._torch_private import unobserved

if TYPE_CHECKING:
    from otel_ml.adapters.pytorch.context import Context

ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.ReLU6: "relu6", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid"}

# By operation: the activation, and which saved tensor shows it.
_NODES = {
    "Relu": ("relu", "result"),
    "Tanh": ("tanh", "result"),
    "Sigmoid": ("sigmoid", "result"),
    "Hardtanh": ("relu6", "self"),
    "Hardswish": ("hardswish", "self"),
    "Gelu": ("gelu", "self"),
    "Silu": ("silu", "self"),
}
_CHANNELS_FIRST = ("Conv", "BatchNorm", "GroupNorm", "Pool")
_CHANNELS_LAST = ("Addmm", "Mm", "Bmm", "Linear", "LayerNorm", "Embedding")
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_MOST_NODES, _MOST_MODULE_CALLS = 20_000, 512
_ROWS = 512
_MOST_CALLS = 8  # Of one activation, as in a recurrence.
_LONGEST_WAY = 8  # In nodes, from an activation back to its layer.


@dataclass
class _Seen:
    activation: str
    rows: int
    by_unit: torch.Tensor  # Whether it was silent throughout, or the share of its values that were flat.


class _Returned(threading.local):
    def __init__(self) -> None:
        self.by_node: dict[int, _Seen] = {}


class Units:
    def __init__(self, context: Context) -> None:
        self._context, self._returned = context, _Returned()

    def module_returned(self, activation: str, output: object) -> None:
        if self._context.devices.any and self._context.devices.capturing():
            return  # Our operations would become part of the program's graph.
        by_node = self._returned.by_node
        if type(output) is torch.Tensor and output.grad_fn is not None and len(by_node) < _MOST_MODULE_CALLS:
            with evidence.charged(self._context.run.recorder), unobserved():
                if (seen := _look_at(activation, output, output.grad_fn)) is not None:
                    by_node[private.next_node_number() - 1] = seen

    def note(self, step: Step, losses: list[torch.Tensor]) -> None:
        """Before the backward pass frees the graph."""
        returned, self._returned.by_node = self._returned.by_node, {}
        with evidence.charged(self._context.run.recorder), unobserved():
            nodes = {private.node_number(node): node for node in graphs.nodes(losses, _MOST_NODES)}
            found = {number: node for number, node in nodes.items() if graphs.operation(node) in _NODES}
            first = min(nodes, default=0)
            found |= {number: seen for number, seen in returned.items() if number >= first}
            if nodes and found:
                self._note(step, _by_name(found, Calls(self._context, first)))

    def _note(self, step: Step, named: dict[tuple[str, str | None], list[Any]]) -> None:
        by_device = defaultdict(list)
        for (name, after), places in named.items():
            spread = places[:: -(-len(places) // _MOST_CALLS)]
            if (seen := _together([_look_at_place(each) for each in spread])) is not None:
                described = partial(evidence.describe_units, seen.activation, len(seen.by_unit), seen.rows)
                share = seen.by_unit.float().mean()
                by_device[share.device].append((name, partial(described, after=after), share))
        for entries in by_device.values():
            names, describers, shares = zip(*entries, strict=True)
            self._context.devices.read_list(step, torch.stack(shares), partial(_store, names, describers))


def _store(names: Any, describers: Any, step: Step, shares: list[float]) -> None:
    entries = zip(names, describers, shares, strict=True)
    step.note(UNITS, modules={name: describe(share) for name, describe, share in entries})


def _by_name(found: dict[int, Any], calls: Calls) -> dict[tuple[str, str | None], list[Any]]:
    """Nodes, and what was seen of modules, by their name and the layer that feeds them."""
    placed: list[tuple[Call | None, str, Any]] = []
    feeders = defaultdict(set)
    for number, place in sorted(found.items()):
        inner, before = next(calls.around(number), None), calls.layer_before(number)
        activation = place.activation if isinstance(place, _Seen) else _NODES[graphs.operation(place)][0]
        if inner is not None and inner.has_weights and (before is None or before.start < inner.start):
            before = inner  # It does its own arithmetic, as a recurrent layer does.
        if before is None or (activation == "sigmoid" and isinstance(before.module, _RECURRENT)):
            continue  # A gate is meant to open and close.
        is_output = all(each.model != before.model for each in calls.layers_after(number))
        if is_output and (activation in evidence.FLAT or inner is None or inner.model is None):
            continue  # A confident model's output is flat, and a loss's hinge is silent.
        own = inner if inner is not None and inner.model and _is_bare(inner.module) else None
        if own is not None:
            feeders[own.name].add(before.name)
        placed.append((own, before.name, place))
    named = defaultdict(list)
    for own, after, place in placed:
        name = own.name if own is not None and len(feeders[own.name]) == 1 else after
        named[name, after].append(place)
    return dict(named)


def _is_bare(module: nn.Module) -> bool:
    return next(module.children(), None) is None and next(module.parameters(), None) is None


def _look_at_place(place: Any) -> _Seen | None:
    if isinstance(place, _Seen):
        return place
    activation, name = _NODES[graphs.operation(place)]
    if activation == "relu6" and private.saved_setting(place, "min_val") != 0:
        return None
    tensor = next((each for key, each in private.saved_tensors(place) if key == name), None)
    return None if tensor is None else _look_at(activation, tensor, place)


def _look_at(activation: str, tensor: torch.Tensor, node: Any) -> _Seen | None:
    if not private.is_plain(tensor) or not (tensor.ndim and tensor.numel()):
        return None
    values = tensor.detach()
    if values.ndim > 2 and _has_channels_first(node, values.ndim):
        values = values.movedim(1, -1)
    values = values[evidence.rows_of(values.shape, _ROWS)].reshape(-1, values.shape[-1])
    if activation in evidence.FLAT:
        middle, reach = evidence.FLAT[activation]
        return _Seen(activation, len(values), ((values.float() - middle).abs() > reach).float().mean(0))
    return _Seen(activation, len(values), values.amax(0) <= evidence.SILENT[activation])


def _has_channels_first(node: Any, ndim: int) -> bool:
    for _ in range(_LONGEST_WAY):
        if (node := next((each for each, _ in node.next_functions if each is not None), None)) is None:
            break
        if (operation := graphs.operation(node)).endswith(_CHANNELS_LAST):
            return False
        if any(each in operation for each in _CHANNELS_FIRST):
            return True
    return ndim > 3


def _together(calls: list[_Seen | None]) -> _Seen | None:
    """A unit is dead only if it is silent in every call."""
    if (first := next(filter(None, calls), None)) is None:
        return None
    alike = [each for each in filter(None, calls) if _form(each) == _form(first)]
    if len(alike) == 1:
        return first
    stacked = torch.stack([each.by_unit for each in alike])
    by_unit = stacked.mean(0) if first.activation in evidence.FLAT else stacked.all(0)
    return _Seen(first.activation, sum(each.rows for each in alike), by_unit)


def _form(seen: _Seen) -> tuple[object, ...]:
    return seen.activation, seen.by_unit.shape, seen.by_unit.device
