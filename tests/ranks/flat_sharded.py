"""Two ranks' programs under the first FSDP, which keeps a slice of each flattened weight."""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

import otel_ml
from tests.adapters.pytorch.nets import Net, loader
from tests.ranks.launching import join_group, tell

KEPT_STEP = 2


def train(name, **options):
    torch.manual_seed(0)
    options["device_id"] = torch.device("cpu")
    model = Net()
    model.fc2 = FullyShardedDataParallel(model.fc2, **options)
    model = FullyShardedDataParallel(model, **options)
    optimizer, wholes, losses = torch.optim.SGD(model.parameters(), lr=0.1), {}, []
    for number, (x, y) in enumerate(loader(4)):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x + rank), y)).backward()
        losses.append(loss.item())
        if number == KEPT_STEP and options["use_orig_params"]:
            with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
                for path, each in model.named_parameters():
                    wholes[f"Net_{path}"] = each.detach().clone().numpy()
                    wholes[f"gradient/Net_{path}"] = each.grad.clone().numpy()
        model.clip_grad_norm_(100.0)
        optimizer.step()
    if rank == 0:
        np.savez(name, **wholes)
    return losses


if __name__ == "__main__":
    rank = join_group()
    tell("unrecorded", rank, train("unrecorded", use_orig_params=True))
    for name, options in {
        "own": {"use_orig_params": True},
        "flat": {"use_orig_params": False},
        "whole": {"use_orig_params": True, "sharding_strategy": ShardingStrategy.NO_SHARD},
    }.items():
        with otel_ml.init(name, quiet=True, collections="weights,biases,gradients", save_interval=2):
            tell(name, rank, train(name, **options))
        dist.barrier()
    dist.destroy_process_group()
