"""Find the operation that first made a NaN or an Inf, from what autograd has saved for the backward pass.

The search goes back from the loss, and stops at every value that it can see to be finite. Autograd saves
only some values, so of the few operations between the last finite one and the first that is not, it takes
the one that is able to do it. Nothing is computed again.
"""

from __future__ import annotations

import enum
import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from otel_ml.adapters.pytorch import graphs, private

_MOST_NODES = 100_000
_MEAN = 1  # Among a loss's reductions.
_NEAR_OVERFLOW = 1000  # As many products as this may be added up.


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# By operation: a saved operand, and which of its values have no finite result.
_UNDEFINED: dict[str, tuple[str, Callable[[torch.Tensor], torch.Tensor]]] = {
    **dict.fromkeys(("Log", "Log2", "Log10"), ("self", lambda x: x <= 0)),
    **dict.fromkeys(("Acos", "Asin"), ("self", lambda x: x.abs() > 1)),
    **dict.fromkeys(("NllLoss", "NllLoss2D"), ("total_weight", lambda x: x == 0)),
    "Log1P": ("self", lambda x: x <= -1),
    "Atanh": ("self", lambda x: x.abs() >= 1),
    "Acosh": ("self", lambda x: x < 1),
    "Div": ("other", lambda x: x == 0),
}
# These save their result, and can spoil a finite input.
_PARTIAL = _words("Sqrt Rsqrt Exp Expm1 Reciprocal Std Pow Tan")
# These take in values that autograd does not save.
_WRITERS = _words("MaskedFill Where IndexPut IndexFill CopySlices Fill Scatter Copy")
_COMBINERS = _words("Add Sub Cat Stack")
# These only hand on what they are given.
_CARRIERS = _words(
    "View UnsafeView ReshapeAlias T Transpose Permute Squeeze Unsqueeze Expand Select Slice Index Gather "
    "Split SplitWithSizes Unbind AsStrided Alias Clone Cat Stack Neg Abs Relu LeakyRelu Gelu Silu Elu Tanh "
    "Sigmoid Hardtanh Clamp NativeDropout Softmax SafeSoftmax LogSoftmax NllLoss Mean Sum Max Min "
    "Add Sub Rsub MaxPool2DWithIndices AvgPool2D AdaptiveAvgPool2D"
)
# These are never given a mask, so -inf is as bad to them as a NaN.
_LAYERS = _words("Addmm Mm Linear Convolution NativeLayerNorm NativeBatchNorm NativeGroupNorm")
# Saved beside the operands and the result, and no sign of where a value came from.
_BYPRODUCTS = ("result", "output", "running_", "logsumexp", "total_weight", "attn_")


class Health(enum.IntEnum):
    FINITE = 0
    MASKED = 1  # It has -inf and nothing worse, as masked scores do.
    SPOILT = 2


class Cause(enum.Enum):
    OPERATION = enum.auto()  # It is known to have made one from finite operands.
    CONSTANT = enum.auto()  # It was given one that needs no gradient.
    UNSAVED = enum.auto()  # It took in an operand that needs no gradient and was not saved.
    LIKELY = enum.auto()


class Culprit(NamedTuple):
    number: int  # Of its node.
    operation: str | None
    cause: Cause
    tensor: torch.Tensor | None  # The first that was seen to be spoilt.
    since: int | None = None  # It may as well be any node from this one on.


def health(tensor: torch.Tensor) -> tuple[Health, float]:
    """With the largest magnitude in it."""
    tensor = private.local(tensor.detach())
    tensor = tensor._values() if tensor.is_sparse else tensor
    if not private.is_plain(tensor) or not tensor.numel():
        return Health.FINITE, 0.0
    least, most = map(float, tensor.aminmax())
    if math.isnan(most) or most == math.inf:
        return Health.SPOILT, math.inf
    return Health.MASKED if least == -math.inf else Health.FINITE, max(-least, most)


def is_bad_data(tensor: torch.Tensor) -> bool:
    """An additive mask holds only 0 and -inf. The logarithm of silence holds other values too."""
    state = health(tensor)[0]
    if state is Health.MASKED:
        return bool(private.local(tensor.detach()).nan_to_num(neginf=0.0).any())
    return state is Health.SPOILT


@dataclass
class _Node:
    node: Any
    number: int
    operation: str
    outputs: set[int] = field(default_factory=set)  # Those that the loss is reached by.
    health: dict[int, Health] = field(default_factory=dict)  # Of each output that was seen.
    spoilt: torch.Tensor | None = None
    cause: Cause | None = None
    hidden: bool = False  # What it saved cannot be read, as in a checkpointed block.
    risky: bool = False  # Its operands are huge, or masked.
    inputs: list[tuple[_Node, int]] = field(default_factory=list)


def find(loss: torch.Tensor) -> Culprit | None:
    """`loss` is not finite."""
    if loss.grad_fn is None:
        return None
    reached = _search(loss)
    first = min((each for each in reached if each.cause or each.spoilt is not None), key=_order)
    if first.cause or first.operation in _PARTIAL:
        return Culprit(first.number, first.operation, first.cause or Cause.OPERATION, first.spoilt)
    suspects = _suspects(first)
    if hidden := [each.number for each in suspects if each.hidden]:
        return Culprit(hidden[-1], None, Cause.LIKELY, first.spoilt, since=hidden[0])
    blamed, cause = _blame(suspects)
    return Culprit(blamed.number, blamed.operation, cause, first.spoilt)


def _order(node: _Node) -> int:
    return node.number


def _search(loss: torch.Tensor) -> list[_Node]:
    """Latest first, so that all who use a value have been asked about it before its own turn."""
    nodes: dict[Any, _Node] = {}
    queue: list[tuple[int, int, _Node]] = []

    def entry(node: Any) -> _Node:
        if node not in nodes:
            nodes[node] = _Node(node, private.node_number(node), graphs.operation(node))
        return nodes[node]

    def reach(node: Any, output: int) -> _Node:
        if not (each := entry(node)).outputs:
            heapq.heappush(queue, (-each.number, id(each), each))
        each.outputs.add(output)
        return each

    reach(loss.grad_fn, loss.output_nr).spoilt = loss
    reached: list[_Node] = []
    while queue and len(reached) < _MOST_NODES:
        each = heapq.heappop(queue)[2]
        if _is_finite(each):
            continue
        saved = list(private.saved_tensors(each.node))
        each.hidden = not saved and private.saves_tensors(each.node)
        for _, tensor in saved:
            if tensor.grad_fn is not None and tensor.output_nr not in (maker := entry(tensor.grad_fn)).health:
                state = health(tensor)[0]
                state = Health.SPOILT if state is Health.MASKED and each.operation in _LAYERS else state
                maker.health[tensor.output_nr] = state
                maker.spoilt = tensor if state is Health.SPOILT else maker.spoilt
        if _is_finite(each):
            continue
        _judge(each, [pair for pair in saved if pair[1].grad_fn is not each.node])
        each.inputs = [
            (reach(*edge), edge[1]) for edge in each.node.next_functions if graphs.is_work(edge[0])
        ]
        reached.append(each)
    return reached


def _is_finite(node: _Node) -> bool:
    return all(node.health.get(output) is Health.FINITE for output in node.outputs)


def _judge(node: _Node, saved: list[tuple[str, torch.Tensor]]) -> None:
    operands = [each for name, each in saved if not name.startswith(_BYPRODUCTS) and private.is_plain(each)]
    is_bad = _is_not_finite if node.operation in _LAYERS else is_bad_data
    if (bad := next((each for each in operands if each.grad_fn is None and is_bad(each)), None)) is not None:
        node.cause, node.spoilt = Cause.CONSTANT, bad
        return
    operand, is_undefined = _UNDEFINED.get(node.operation, ("", torch.isnan))
    if operand == "total_weight" and private.saved_setting(node.node, "reduction") != _MEAN:
        operand = ""  # A mean over no targets is undefined. Their sum is not, and leaves the same trace.
    if any(name == operand and _is_number(each) and is_undefined(each).any() for name, each in saved):
        node.cause = Cause.OPERATION
    if operands:
        largest = math.prod(max(health(each)[1], 1.0) for each in operands)
        node.risky = largest * _NEAR_OVERFLOW > torch.finfo(operands[0].dtype).max


def _is_not_finite(tensor: torch.Tensor) -> bool:
    return health(tensor)[0] is not Health.FINITE


def _is_number(tensor: torch.Tensor) -> bool:
    """Also an integer that the program wrote, as in `x / 0`."""
    return private.is_plain(tensor) or (type(tensor) is torch.Tensor and tensor.dtype is torch.int64)


def _suspects(spoilt: _Node) -> list[_Node]:
    """The first node whose output is spoilt, after those before it of which nothing is known."""
    suspects, waiting = {id(spoilt): spoilt}, [spoilt]
    while waiting:
        for each, output in waiting.pop().inputs:
            if id(each) not in suspects and each.health.get(output) is not Health.FINITE:
                suspects[id(each)] = each
                waiting.append(each)
    return sorted(suspects.values(), key=_order)


def _blame(suspects: list[_Node]) -> tuple[_Node, Cause]:
    able = [each for each in suspects if each.operation not in _CARRIERS]
    if risky := [each for each in able if each.risky]:
        return risky[0], Cause.LIKELY
    if takers := [each for each in suspects if _takes_in(each)]:
        return takers[0], Cause.UNSAVED
    return (able or suspects)[-1], Cause.LIKELY


def _takes_in(node: _Node) -> bool:
    constant = any(each is None for each, _ in node.node.next_functions)
    return node.operation in _WRITERS or (constant and node.operation in _COMBINERS)
