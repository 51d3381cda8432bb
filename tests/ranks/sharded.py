"""Four ranks' programs with sharded weights. The first rank keeps the whole tensors to compare with."""

import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import otel_ml
from tests.adapters.pytorch.nets import Net, data, loader
from tests.ranks.launching import join_group, tell

DELAY = 0.3
KEPT_STEP = 2
REDUCTIONS = ["abs_mean", "abs_max", "sum", "l1", "variance"]


def shard(mesh):
    """`fc2` has three rows, so on four ranks one shard is empty, and on two they are uneven."""
    torch.manual_seed(0)
    model = Net()
    fully_shard(model.fc1, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(name, model, *, scaled=False, slow=False, offset=0):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    scaler, wholes = torch.amp.GradScaler("cpu", enabled=scaled), {}
    for number, (x, y) in enumerate(loader(8 if slow else 4)):
        time.sleep(DELAY * (slow and rank == 3))
        optimizer.zero_grad()
        scaler.scale(nn.functional.cross_entropy(model(x + offset), y)).backward()
        for path, each in model.named_parameters() if number == KEPT_STEP else ():
            wholes[f"Net_{path}"] = each.detach().full_tensor().numpy().copy()
            wholes[f"gradient/Net_{path}"] = each.grad.full_tensor().numpy() / scaler.get_scale()
        if not scaled:
            nn.utils.clip_grad_norm_(model.parameters(), 100.0, foreach=False)
        scaler.step(optimizer)
        scaler.update()
    if rank == 0:
        np.savez(name, **wholes)
    return [each.detach().to_local().tolist() for each in model.parameters()]


def fsdp(name, **options):
    before = dist.group.WORLD._get_sequence_number_for_group()
    weights = train(name, shard(line), offset=rank, **options)
    return {"weights": weights, "collectives": dist.group.WORLD._get_sequence_number_for_group() - before}


def tensor_parallel(mesh):
    torch.manual_seed(0)
    model = Net()
    model.relu.inplace = False
    return parallelize_module(model, mesh, {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()})


def by_hand():
    whole = torch.arange(35.0).reshape(5, 7) - 9
    otel_ml.save_tensor("grid", distribute_tensor(whole, square, [Shard(1), Shard(0)]))
    otel_ml.save_tensor("twice", distribute_tensor(whole, square, [Shard(1), Shard(1)]))
    otel_ml.save_tensor("repeated", distribute_tensor(whole, square, [Replicate(), Shard(0)]))
    otel_ml.save_tensor("terms", DTensor.from_local(data()[0], line, [Partial()]))
    missed = distribute_tensor(whole, line, [Shard(0)])
    if rank != 1:
        otel_ml.save_tensor("missed", missed)


def record(name, program, **settings):
    with otel_ml.init(name, quiet=True, **settings):
        tell(name, rank, program())
    dist.barrier()


if __name__ == "__main__":
    rank = join_group()
    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    raw = {"collections": "weights,biases,gradients", "save_interval": 2}
    reduced = otel_ml.Collection(
        "weights", reduction_config=otel_ml.ReductionConfig.from_dict({"reductions": REDUCTIONS})
    )
    tell("unrecorded", rank, fsdp("unrecorded"))
    record("fsdp", lambda: fsdp("fsdp"))
    record("raw", lambda: fsdp("raw"), **raw)
    record("reduced", lambda: fsdp("reduced"), collections=[reduced], save_interval=2)
    record("scaled", lambda: fsdp("scaled", scaled=True))
    record("slow", lambda: fsdp("slow", slow=True))
    record("hybrid", lambda: train("hybrid", shard(square), offset=rank), **raw)
    record("tensor", lambda: train("tensor", tensor_parallel(line)), **raw)
    record("both", lambda: train("both", fully_shard(tensor_parallel(square["inner"]), mesh=square["outer"])))
    record("by_hand", by_hand, include_regex=".*")
    dist.destroy_process_group()
