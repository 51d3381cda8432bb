"""Every use of the private API of `torch.distributed`, but for the functions that are wrapped by name."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from otel_ml.adapters.pytorch.private import missing

FSDP_COLLECTIVES = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
FUNCTIONAL_COLLECTIVES = "torch.distributed._functional_collectives"

_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
_HOOKS_THAT_DO_NOT_AVERAGE = ("post_localSGD_hook", "debugging_hooks")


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


def is_flat_sharder(module: torch.nn.Module) -> bool:
    """Whether it is the first FSDP's wrapper, which keeps a slice of its flattened parameters."""
    return isinstance(module, getattr(sys.modules.get(_FSDP1), "FullyShardedDataParallel", ()))


def is_flattened(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def flat_slices(wrapper: Any) -> Iterator[tuple[torch.Tensor, int, int, int]]:
    """Each parameter of such a wrapper, with its whole size, and the start and size of this rank's slice."""
    handle = vars(wrapper).get("_handle")
    if handle is None or not getattr(handle, "uses_sharded_strategy", False):
        return
    flat = handle.flat_param
    if not all(hasattr(flat, name) for name in ("_sharded_size", "_params", "_numels", "_shard_param_infos")):
        missing("FlatParameter._shard_param_infos", "FSDP's shards are taken for whole tensors")
        return
    size = flat._sharded_size.numel()
    yield flat, size * handle.world_size, size * handle.rank, size
    for each, whole, own in zip(flat._params or (), flat._numels, flat._shard_param_infos, strict=False):
        yield each, whole, own.intra_param_start_idx or 0, own.numel_in_shard or 0


def compiles_autograd() -> bool:
    """Then a hook on the graph would be compiled with it."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


def after_graph(callback: Callable[[], None], _: None = None) -> None:
    """From within a backward pass: call it when the graph is done, ahead of those that are queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
