"""Every use of the private API of `torch.distributed`, but for the functions that are wrapped by name."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

FSDP_COLLECTIVES = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
FUNCTIONAL_COLLECTIVES = "torch.distributed._functional_collectives"

_HOOKS_THAT_DO_NOT_AVERAGE = ("post_localSGD_hook", "debugging_hooks")

_graph_task: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", lambda: -1)


def group_setter() -> tuple[object, str] | None:
    """What makes a process group the default, however `init_process_group` was imported."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return (module, "_update_default_pg") if hasattr(module, "_update_default_pg") else None


def has_run(wrapper: Any) -> bool:
    """Whether a DistributedDataParallel has been called."""
    return bool(vars(wrapper).get("_lazy_init_ran", True))


def averages(wrapper: Any) -> bool:
    """Whether it gives every rank the same gradients. A hook of the user's may do anything."""
    homes = (getattr(hook, "__module__", None) or "" for hook, _ in vars(wrapper).get("_comm_hooks", ()))
    return all(home.startswith("torch.") and not home.endswith(_HOOKS_THAT_DO_NOT_AVERAGE) for home in homes)


def joins(wrapper: Any) -> bool:
    return bool(getattr(vars(wrapper).get("_join_config"), "enable", False))


def in_backward() -> bool:
    return _graph_task() != -1


def compiles_autograd() -> bool:
    """Then a hook on the graph would be compiled with it."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


def after_graph(callback: Callable[[], None], _: None = None) -> None:
    """From within a backward pass: call it when the graph is done, ahead of those that are queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
