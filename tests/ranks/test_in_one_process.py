"""What needs no second rank: reruns, `set_step` in a found loop, hashes, and waits on a simulated device."""

import contextlib
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo import compiled_autograd
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import otel_ml
from otel_ml.adapters.pytorch import fingerprints
from otel_ml.store.fingerprints import compare
from tests.adapters.pytorch.nets import Net, data, loader, setup, train
from tests.adapters.pytorch.test_accelerator import device  # noqa: F401
from tests.ranks.launching import ENVIRONMENT
from tests.recorded import Recorded, recording


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ENVIRONMENT["GLOO_SOCKET_IFNAME"])
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def patched():
    owners = {
        torch.nn.Module: "__call__",
        dist.Work: "wait",
        DistributedDataParallel: "_sync_buffers",
        torch.autograd: "_engine_run_backward",
    }
    return [vars(owner)[name] for owner, name in owners.items()]


@pytest.mark.parametrize("by_hand", [False, True])
def test_rerunning_a_cell_stacks_nothing(tmp_path, group, by_hand):
    def interrupt(*_):
        raise KeyboardInterrupt

    def batches(count):
        return otel_ml.steps(loader(count)) if by_hand else loader(count)

    originals = patched()
    for _ in range(5):
        otel_ml.init(tmp_path / "run", quiet=True, trace_interval=1)
        model, optimizer, criterion = setup()
        otel_ml.watch(model, "Net")
        parallel = DistributedDataParallel(model)
    hook = model.fc2.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(parallel, optimizer, criterion, batches(3))
    hook.remove()
    otel_ml.init(tmp_path / "run", quiet=True, trace_interval=1)
    losses = train(parallel, optimizer, criterion, batches(4))
    assert [each.__wrapped__.__name__ for each in patched()] == [each.__name__ for each in originals]
    assert not any(hasattr(each.__wrapped__, "__wrapped__") for each in patched())
    otel_ml.shutdown()
    recorded = Recorded(tmp_path / "run")
    assert patched() == originals and recorded.run.attempts() == [1] and recorded.values("loss") == losses
    roots = [span for span in recorded.spans if span["name"] == "train step"]
    assert len({span["ml.step"] for span in roots}) == len(roots) == recorded.counts["train"] <= 5
    assert not any(span.get("parentSpanId") for span in roots)
    assert sum(span["name"] == "backward" for span in recorded.spans) == 4


@pytest.mark.parametrize("fetched", [False, True])
def test_set_step_amid_a_loop_that_is_found(record, fetched, warnings_said):
    numbers = [*range(50, 80), *range(200, 230)]
    with record() as recorded:
        model, optimizer, criterion = setup()
        losses = []
        for number, batch in zip(numbers, loader(60) if fetched else [data()] * 60, strict=True):
            if fetched or number in (50, 200):
                otel_ml.set_step(torch.tensor(number))
            losses += train(model, optimizer, criterion, [batch])
    assert (recorded.numbers("loss"), recorded.values("loss")) == (numbers, losses) and not warnings_said()
    assert recorded.run.tensor("Net_fc1.weight").steps("train") == [50, 52, 60, 200]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8, torch.complex64])
@pytest.mark.parametrize(
    "way", [fingerprints.hash_on_host, lambda tensor: fingerprints.hash_on_device([tensor])]
)
def test_a_hash_follows_values_and_their_order_but_not_their_layout(dtype, way):
    values = (torch.arange(24) - 5).reshape(4, 6).to(dtype)
    changed, swapped = values.clone(), values.clone()
    changed[3, 5] += 1
    swapped[0, :2] = values[0, :2].flip(0)
    assert int(way(values)) == int(way(values.t().contiguous().t()))
    assert (
        len({int(way(each)) for each in (values, changed, swapped, -values, values[:0], values[0, 0])}) == 6
    )


def test_fingerprints_come_from_a_device_without_waiting_for_it(tmp_path, monkeypatch, device):  # noqa: F811
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        with recording(tmp_path):
            model, optimizer, criterion = setup()
            train(model, optimizer, criterion, loader(4))
            model.fc1.bias.data[0] += rank
            optimizer.param_groups[0]["lr"] = 0.0
            train(model, optimizer, criterion, loader(2))
            assert not device.waits
    found = [(each.step, each.differing, each.declared) for each in compare(otel_ml.open_run(tmp_path))]
    assert found == [(0, (), False), (2, (), False), (5, ("Net_fc1.bias",), False)]


def test_on_a_device_the_wait_is_as_long_as_the_device_stood(record, group, device):  # noqa: F811
    def hold_up(gradient):
        """As DDP does, it makes the device wait once the graph is done, and lets the host go on."""
        torch.autograd.Variable._execution_engine.queue_callback(lambda: device.launch(0.2))

    with record() as recorded:
        model, optimizer, criterion = setup()
        model.fc1.weight.register_hook(hold_up)
        train(DistributedDataParallel(model), optimizer, criterion, loader(4))
        assert not device.waits
        time.sleep(max(device.free_at - time.perf_counter(), 0))
    phases = recorded.phases()
    assert np.median(phases["wait"]) > 0.15 > np.median(phases["backward"])


@pytest.mark.parametrize("way", ["static_graph", "find_unused_parameters", "reentrant", "compiled autograd"])
def test_ddps_other_ways_train_as_before(record, group, way):
    class Checkpointed(Net):
        def forward(self, x):
            return checkpoint(super().forward, x.clone().requires_grad_(), use_reentrant=True)

    def weights():
        torch.manual_seed(0)
        model = Checkpointed() if way == "reentrant" else Net()
        parallel = DistributedDataParallel(model, **({way: True} if "_" in way else {}))
        graphs = []
        if way == "compiled autograd":  # It refuses DDP's reducer, so it is for another model.
            parallel(data()[0]).sum().backward()
            parallel = model = Net()
        compiling = compiled_autograd._enable(lambda graph: graphs.append(graph) or graph)
        with compiling if way == "compiled autograd" else contextlib.nullcontext():
            train(parallel, torch.optim.SGD(model.parameters(), 0.1), torch.nn.CrossEntropyLoss(), loader(4))
        compiled_autograd.reset()
        return [each.tolist() for each in model.parameters()], [len(each.graph.nodes) for each in graphs]

    expected = weights()
    with record() as recorded:
        assert weights() == expected
    assert recorded.counts["train"] >= 4
    assert (recorded.phases()["wait"][-3:] >= 0).tolist() == [way != "compiled autograd"] * 3


def test_a_work_of_the_users_own_class_is_waited_for_as_before(record, group):
    class Mine(dist.Work):
        pass

    def outcome():
        with pytest.raises(RuntimeError) as caught:
            Mine().wait(timedelta(milliseconds=1))
        return type(caught.value)

    expected = outcome()
    with record():
        assert outcome() is expected
