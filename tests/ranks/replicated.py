"""Two ranks' programs with replicated weights. Each is recorded into a folder of its name."""

import contextlib
import hashlib
import random
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import otel_ml
from tests.adapters.pytorch.nets import Net, data, loader
from tests.ranks.launching import join_group, tell

DELAY = 0.1
SLOW_STEPS = 14
DRIFT_AT = 17


class Normed(Net):
    """It has buffers, which DDP broadcasts as a forward pass begins."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return super().forward(self.norm(x))


def build(kind=Net):
    torch.manual_seed(0)
    random.seed(0)
    model = DistributedDataParallel(kind())
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def update(model, optimizer, batch, hook=None):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(batch[0] + rank), batch[1])
    if hook is not None:
        loss.register_hook(lambda _: hook())
    loss.backward()
    optimizer.step()


def dawdle():
    time.sleep(DELAY * rank)


def healthy():
    """With micro-batches, and an extra value on one rank. Returns what recording must not change."""
    model, optimizer = build(Normed)
    group = dist.group.WORLD
    before = group._get_sequence_number_for_group()
    for number, (x, y) in enumerate(loader(48)):
        with contextlib.nullcontext() if number % 2 else model.no_sync():
            nn.functional.cross_entropy(model(x.roll(rank, 0)), y).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
            if rank:
                otel_ml.save_scalar("extra", number)
                otel_ml.save_tensor("mine", x)
    state = [each.tolist() for each in model.state_dict().values()], random.getstate()
    digest = hashlib.sha256(repr((state, torch.get_rng_state().tolist())).encode()).hexdigest()
    return {"state": digest, "collectives": group._get_sequence_number_for_group() - before}


def drifting():
    model, optimizer = build()
    for number in range(32):
        if number == DRIFT_AT and rank:
            weight = model.module.fc2.weight.data
            weight[0, 0] = torch.nextafter(weight[0, 0], weight[0, 0] * 2)
        if number == DRIFT_AT:
            optimizer.param_groups[0]["lr"] = 0.0  # So that rounding does not heal it.
        update(model, optimizer, data())


def bypassed():
    model, optimizer = build()
    for _ in range(4):
        update(model.module, optimizer, data())


def unsynchronised():
    model, optimizer = build()
    model.register_comm_hook(None, noop_hook)
    for _ in range(4):
        update(model, optimizer, data())


def uneven():
    model, optimizer = build()
    for _ in range(3):
        with model.join():
            for _ in range(4 + rank):
                update(model, optimizer, data())


def slow_backward():
    model, optimizer = build()
    for batch in loader(SLOW_STEPS):
        update(model, optimizer, batch, hook=dawdle)


def slow_outside():
    model, optimizer = build(Normed)
    for _ in range(SLOW_STEPS):
        dawdle()
        update(model, optimizer, data())


def slow_before_a_barrier():
    model, optimizer = build()
    for batch in loader(SLOW_STEPS):
        update(model, optimizer, batch)
        dawdle()
        dist.barrier()
    time.sleep(20 * DELAY * rank)
    dist.barrier()  # After the loop, so no step's.


def slow_by_hand():
    """With no DDP, and a collective that was imported before recording began."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in otel_ml.steps(loader(SLOW_STEPS)):
        with otel_ml.phase("augment"):
            dawdle()
        with otel_ml.phase("learn"):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.roll(rank, 0)), y).backward()
            for work in [all_reduce(each.grad, async_op=True) for each in model.parameters()]:
                work.wait()
        optimizer.step()


def collectives():
    """A step for each, in which the first rank waits for the second."""
    mesh, value = init_device_mesh("cpu", (2,)), torch.ones(2)
    calls = [
        lambda: dist.all_reduce(value),
        lambda: dist.broadcast(value, 1),
        lambda: dist.all_gather([value.clone(), value.clone()], value),
        lambda: dist.all_gather_object([None, None], rank),
        lambda: dist.send(value, 0) if rank else dist.recv(value, 1),
        dist.monitored_barrier,
        lambda: DTensor.from_local(value, mesh, [Shard(0)]).full_tensor(),
    ]
    for call in calls:
        call()  # The first time, it may import.
        dist.barrier()
        with otel_ml.step():
            time.sleep(3 * DELAY * rank)
            call()


def saving_on_a_thread():
    group = dist.new_group()
    thread = threading.Thread(target=lambda: (time.sleep(5 * DELAY * rank), dist.barrier(group)))
    thread.start()
    with otel_ml.step():
        thread.join()


def compiled():
    model, optimizer = build()
    graphs = []
    model = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)

    @torch.compile(backend="eager", fullgraph=True)
    def total(value):
        dist.all_reduce(value, dist.ReduceOp.SUM)
        return value + 1

    for batch in loader(SLOW_STEPS):
        dawdle()
        update(model, optimizer, batch)
    return {"graphs": len(graphs), "total": total(torch.ones(())).item()}


def record(program, name=None, **settings):
    name = name or program.__name__
    with otel_ml.init(name, quiet=True, **settings):
        tell(name, rank, program())
    dist.barrier()


if __name__ == "__main__":
    rank = join_group()
    tell("unrecorded", rank, healthy())
    record(healthy, trace_interval=1)
    record(healthy, "raw", collections="weights,gradients,optimizer_variables", save_interval=10)
    record(healthy, "all", collections="weights", save_interval=10, include_workers="all")
    for program in (drifting, bypassed, unsynchronised, uneven, collectives, saving_on_a_thread, compiled):
        record(program)
    for program in (slow_backward, slow_outside, slow_before_a_barrier, slow_by_hand):
        record(program)
    dist.destroy_process_group()
