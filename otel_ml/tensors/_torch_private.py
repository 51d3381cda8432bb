"""Every use of torch's private interface. Each is looked up by name, so a missing one costs a feature."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

_GUARDS = ("DisableTorchFunction", "_DisableTorchDispatch", "_DisableFuncTorch", "_DisableAutocast")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run operations on plain tensors as they are, unseen by modes, transforms, autocast and the tracer."""
    with contextlib.ExitStack() as stack:
        for name in _GUARDS:
            if guard := getattr(torch._C, name, None):
                stack.enter_context(guard())
        stack.enter_context(untraced())
        yield


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Keep operations out of autograd's graph and of `torch.jit.trace`'s."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if is_tracing() and (set_state := getattr(torch._C, "_set_tracing_state", None)):
            stack.callback(set_state, torch._C._get_tracing_state())
            set_state(None)
        yield


def is_tracing() -> bool:
    get_state = getattr(torch._C, "_get_tracing_state", None)
    return get_state is not None and get_state() is not None


def is_fake(tensor: torch.Tensor) -> bool:
    check = _loaded("torch._subclasses.fake_tensor", "is_fake")
    return check is not None and bool(check(tensor))


def is_symbolic_zero(tensor: torch.Tensor) -> bool:
    """Whether it is one of the all-zero tensors without memory that forward-mode autograd makes."""
    return hasattr(tensor, "_is_zerotensor") and bool(tensor._is_zerotensor())


def is_dtensor(tensor: torch.Tensor) -> bool:
    modules = ("torch.distributed.tensor", "torch.distributed._tensor")  # The second is its home before 2.5.
    return any(isinstance(tensor, _loaded(module, "DTensor") or ()) for module in modules)


def local_shard(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if hasattr(tensor, "_local_tensor") else tensor.to_local()
    return local


def without_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor under the wrappers of `vmap`, `grad` and `functionalize`."""
    functorch = getattr(torch._C, "_functorch", None)
    is_wrapped = getattr(functorch, "is_functorch_wrapped_tensor", None)
    while functorch and is_wrapped and is_wrapped(tensor):
        if (sync := getattr(torch, "_sync", None)) and functorch.is_functionaltensor(tensor):
            sync(tensor)  # Applies writes made through its views.
        tensor = functorch.get_unwrapped(tensor)
    return tensor


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor. The public way needs `coalesce`, which waits for the device."""
    if hasattr(tensor, "_indices"):
        return tensor._indices(), tensor._values()
    tensor = tensor.coalesce()
    return tensor.indices(), tensor.values()


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)
