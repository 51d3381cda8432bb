"""Every use of PyTorch's private API. Each is looked for first, and has a fallback or a warning."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from otel_ml._faults import warn_once
from otel_ml.adapters.base import Patches

_eval_frame: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)


def _or_else(owner: object, name: str, answer: object) -> Callable[..., Any]:
    return getattr(owner, name, lambda *args: answer)


# True in code that Dynamo is tracing. It folds the call, so that the rest of a wrapper is never seen.
tracing: Callable[[], bool] = torch.compiler.is_dynamo_compiling

_graph_task = _or_else(torch._C, "_current_graph_task_id", -1)
_forward_grad_enabled = _or_else(torch._C, "_is_fwd_grad_enabled", True)
jit_tracing = _or_else(torch._C, "_is_tracing", False)
_wrapped_by_functorch = _or_else(getattr(torch._C, "_functorch", None), "is_functorch_wrapped_tensor", False)
dispatch_modes = _or_else(torch._C, "_len_torch_dispatch_stack", 0)
_dispatch_mode = _or_else(torch._C, "_get_dispatch_mode", None)
_mode_keys = getattr(torch._C, "_TorchDispatchModeKey", None)
_FAKING_KEYS = [getattr(_mode_keys, name) for name in ("FAKE", "PROXY") if hasattr(_mode_keys, name)]


profiler_state: Any = torch.autograd.profiler
if not hasattr(profiler_state, "_is_profiler_enabled"):
    profiler_state = SimpleNamespace(_is_profiler_enabled=False)
profiler_is_running = partial(getattr, profiler_state, "_is_profiler_enabled")


def missing(what: str, effect: str) -> None:
    warn_once(what, f"torch {torch.__version__} has no {what}, so {effect}")


def hide_from_dynamo(function: Callable[..., Any], *, callees_too: bool) -> None:
    """Never compile this function's frame.

    A wrapper shared by all modules would otherwise use up the recompile limit, and leave the rest eager.
    """
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(function.__code__)


# Before torch 2.7 a frame's callees cannot be hidden with it, so Dynamo is switched off by hand.
pause_dynamo: Callable[[Any], Any] | None = (
    None if hasattr(_eval_frame, "set_code_exec_strategy") else getattr(_eval_frame, "set_eval_frame", None)
)


def keep_dynamo_shortcut(patches: Patches, original: object, wrapper: object) -> None:
    """Dynamo steps over `Module.__call__` only if it is the function that Dynamo met when it was imported."""

    def point(old: object, new: object) -> None:
        for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
            module: Any = sys.modules.get(name)
            if getattr(module, "unpatched_nn_module_call", None) is old:
                module.unpatched_nn_module_call = new

    point(original, wrapper)
    patches.on_undo(lambda: point(wrapper, original))


def only_passes_on(module_call: Callable[..., Any]) -> bool:
    """Whether that is all that `Module.__call__` does: to `_compiled_call_impl`, or else to `_call_impl`."""
    code = getattr(module_call, "__code__", None)
    return code is not None and code.co_names == ("_compiled_call_impl", "_call_impl")


def keep_scriptable(patches: Patches, wrapper: object, operator: str) -> None:
    """TorchScript knows the functions that it has operators for by their identity."""
    builtins: Any = sys.modules.get("torch.jit._builtins")
    if hasattr(builtins, "_get_builtin_table"):
        table = builtins._get_builtin_table()
        table[id(wrapper)] = operator
        patches.on_undo(lambda: table.pop(id(wrapper), None))


def stand_in_for_operator(wrapper: Any, original: object, owner: Any, name: str) -> None:
    """It pickles by name, and Dynamo, which lists the operators once, goes on knowing the original."""
    wrapper.__module__, wrapper.__qualname__, wrapper._torchdynamo_inline = owner.__name__, name, original


def in_compiled_code() -> bool:
    """Between two graphs of a compiled function."""
    callers = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" for frame, _ in callers)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Inside `vmap` or `grad`, a tensor has no values to read."""
    return bool(_wrapped_by_functorch(tensor))


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def not_for_real() -> bool:
    """Whether a call is only being traced or recomputed, and so is no work of the program's loop."""
    if _graph_task() != -1 or jit_tracing():
        return True
    return bool(dispatch_modes()) and (_faking() or torch.compiler.is_compiling())


def _faking() -> bool:
    """Tensors have no values, or `make_fx` forbids reading them."""
    return any(_dispatch_mode(key) is not None for key in _FAKING_KEYS)


def tracks_gradients() -> bool:
    """Also inside an autograd Function, where reentrant checkpointing runs its first pass without them."""
    return torch.is_grad_enabled() or not (_forward_grad_enabled() or torch.is_inference_mode_enabled())


def loader_iterator_class() -> type | None:
    return getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", None)


def is_loss(module: torch.nn.Module) -> bool:
    return isinstance(module, getattr(torch.nn.modules.loss, "_Loss", ()))


# The operators that `torch.nn.functional` looks up on each call of a loss, however that was imported. Each
# has the place of its reduction among its arguments, if a sum is over the targets, and otherwise None.
_LOSS_OPERATORS: dict[str, int | None] = {
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "kl_div"), 2),
    **dict.fromkeys(("cross_entropy_loss", "nll_loss_nd", "binary_cross_entropy"), 3),
    "binary_cross_entropy_with_logits": 4,
    **dict.fromkeys(("ctc_loss", "poisson_nll_loss", "cosine_embedding_loss", "hinge_embedding_loss")),
    **dict.fromkeys(("margin_ranking_loss", "triplet_margin_loss", "multi_margin_loss")),
    "multilabel_margin_loss": None,
}
MEAN, SUM = 1, 2  # Reductions, as these operators are given them.


def loss_operators() -> Iterator[tuple[object, str, int | None]]:
    """Each one's owner and name, and the place of its reduction."""
    for name, reduction_at in _LOSS_OPERATORS.items():
        for owner in (getattr(torch._C, "_nn", None), torch):
            if hasattr(owner, name):
                yield owner, name, reduction_at
                break


def is_replica(module: torch.nn.Module) -> bool:
    """One of the copies that DataParallel runs, each on a thread."""
    return bool(vars(module).get("_is_replica"))


def compiled_inside(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module that `torch.compile` wrapped."""
    return _part(module, "_orig_mod")


def wrapped_inside(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module that `torch.compile`, Lightning Fabric or the first FSDP has put a wrapper around."""
    return _part(module, "_orig_mod", "_forward_module", "_fsdp_wrapped_module")


def _part(module: torch.nn.Module, *names: str) -> torch.nn.Module | None:
    """A scripted module keeps its parts in something that is no dictionary, and has no `get`."""
    parts: dict[str, torch.nn.Module] = vars(module).get("_modules", {})
    return next((parts[name] for name in names if name in parts), None)


def is_compiled(module: torch.nn.Module) -> bool:
    return compiled_inside(module) is not None or vars(module).get("_compiled_call_impl") is not None


# What wrappers put into the names of a model's parts.
WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def has_packed_weights(module: torch.nn.Module) -> bool:
    """Quantized layers keep their weights outside `parameters()`."""
    return any(
        "_packed_params" in vars(each) or "_packed_params" in each._modules for each in module.modules()
    )


def was_built(optimizer_class: type[torch.optim.Optimizer]) -> bool:
    """The first instance of a class marks its `step`."""
    return bool(getattr(optimizer_class.step, "hooked", False))


def loss_scale(scaler: Any) -> torch.Tensor | None:
    """As a tensor on its device: `get_scale` would wait for it."""
    scale: torch.Tensor | None = getattr(scaler, "_scale", None)
    return scale


def norm_function() -> tuple[object, str] | None:
    """What `clip_grad_norm_` calls, which is reached however and whenever that was imported."""
    module = torch.nn.utils.clip_grad
    return (module, "_get_total_norm") if hasattr(module, "_get_total_norm") else None


def version(tensor: torch.Tensor) -> int:
    """It grows with each change in place."""
    try:
        return tensor._version
    except (AttributeError, RuntimeError):  # Tensors made in inference mode have none.
        return 0


def local(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own part: anything done to the whole may be a collective."""
    return getattr(tensor, "_local_tensor", tensor)


def multiplied(tensors: list[torch.Tensor], factor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Copies, in one launch where torch can."""
    plain = all(type(each) is torch.Tensor and each.layout is torch.strided for each in tensors)
    if plain and hasattr(torch, "_foreach_mul"):
        return torch._foreach_mul(tensors, factor.reshape(()))
    return [each * factor for each in tensors]


def profiler_start() -> tuple[object, str]:
    """What every kind of profile begins with, ahead of its warm-up."""
    return profiler_state, "_prepare_profiler"


def profiler_stop() -> tuple[object, str] | None:
    """What every kind of profile ends with."""
    if hasattr(profiler_state, "_disable_profiler"):
        return profiler_state, "_disable_profiler"
    missing("_disable_profiler", "its profiles get no markers")
    return None


def has_more(loader_iterator: Any) -> bool:
    """False where it cannot be told."""
    try:
        return bool(loader_iterator._num_yielded < len(loader_iterator))
    except Exception:  # The length is the user's sampler's.
        return False


# Autograd numbers each thread's nodes as it makes them. Without that, no node is found to be in any module.
next_node_number: Callable[[], int] = _or_else(torch.autograd, "_get_sequence_nr", 0)


def node_number(node: Any) -> int:
    return node._sequence_nr() if hasattr(node, "_sequence_nr") else 0


def saved_tensors(node: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """What a built-in node keeps for the backward pass, by name.

    Not what is kept through hooks: to unpack a checkpointed tensor would run the model again.
    """
    for name in _saved_names(node.__class__):
        try:
            raw = getattr(node, f"_raw_saved_{name}")
            if isinstance(raw, tuple) or getattr(raw, "unpack_hook", True) is not None:
                continue
            tensor = getattr(node, f"_saved_{name}")
        except RuntimeError:  # It has been freed, or changed in place.
            continue
        if tensor is not None:
            yield name, tensor


@cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw_saved_") for name in vars(kind) if name.startswith("_raw_saved_")]


def saves_tensors(node: Any) -> bool:
    return bool(_saved_names(node.__class__))


def saved_setting(node: Any, name: str) -> object:
    return getattr(node, f"_saved_{name}", None)


_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def is_plain(tensor: torch.Tensor) -> bool:
    """It is dense, holds real floats, and no subclass or transform has a say in what is done to it."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype in _PLAIN_DTYPES
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or _wrapped_by_functorch(tensor))
        and tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()  # FSDP frees it between uses.
    )


COMPILER_MODULE = "torch._dynamo.convert_frame"


def frame_compiler() -> tuple[object, str] | None:
    """What Dynamo calls for each function that it has no fitting graph for."""
    module = sys.modules[COMPILER_MODULE]
    return (module, "_compile") if hasattr(module, "_compile") else None


def compilation(
    args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception | None
) -> tuple[CodeType, int, str, bool]:
    """Of that call, once over: the code, which compilation of it this was, why, and if Dynamo gave up."""
    history = _or_else(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", ())()
    reason = getattr(history[-1], "recompile_reason", None) if history else None
    count = (getattr(kwargs.get("compile_id"), "frame_compile_id", None) or 0) + 1
    gave_up = "recompile limit" in str(error).lower() or "LimitExceeded" in type(error).__name__
    return args[0], count, reason or "", gave_up
