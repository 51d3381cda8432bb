"""The accelerator's path: its logic on a simulated device. `benchmarks/gpu` has the tests for a real one."""

import gc
import os
import weakref

import pytest
import torch
from pytest import approx

import otel_ml
from benchmarks.gpu.checks import Operations
from benchmarks.gpu.machines import Simulation
from otel_ml.adapters.pytorch import capture, devices, fingerprints
from otel_ml.recording import active, recorder
from otel_ml.telemetry.step import Step
from otel_ml.tensors import _torch_device, _torch_packs, _torch_streams
from tests.adapters.pytorch.nets import loader, setup, train

KERNEL = 0.02


@pytest.fixture
def device():
    with Simulation().in_use() as simulation:
        yield simulation


def test_phases_are_the_devices_and_the_loss_comes_late_with_no_wait(record, device):
    with record() as recorded:
        model, optimizer, criterion = setup()
        model.fc1.register_forward_hook(lambda *_: device.launch(KERNEL))
        model.fc1.weight.register_hook(lambda _: device.launch(2 * KERNEL))
        losses = train(model, optimizer, criterion, loader(8))
        assert device.waits == 0
    assert recorded.values("loss") == losses
    phases = recorded.phases()
    assert (phases["forward"] >= KERNEL * 0.99).all() and (phases["backward"] >= 2 * KERNEL * 0.99).all()
    assert sum(phases.values()) == approx(recorded.durations())
    table = recorded.run.step_table("train")
    assert (table.starts[1:] >= (table.starts + table.durations)[:-1]).all()


def test_a_device_with_no_events_is_read_for_many_steps_at_once(record, device, monkeypatch):
    monkeypatch.setattr(devices, "make_clock", lambda _: None)
    monkeypatch.setattr(recorder, "MAX_WAITING", 4)
    with record() as recorded:
        losses = train(*setup(), loader(12))
    assert recorded.values("loss") == losses


def test_the_budget_hears_how_long_summaries_keep_the_device_busy(record, device, monkeypatch):
    launch = _torch_device._launch
    monkeypatch.setattr(_torch_device, "_launch", lambda *args: (device.launch(3600), launch(*args))[1])
    with record():
        train(*setup(), loader(1))
        monkeypatch.setattr("benchmarks.gpu.machines._Event.query", lambda event: True)
        budget = active.run.recorder.pipeline.budget
    assert budget.summaries.spent / 1e9 == approx(2 * 3600, rel=0.1)  # Weights and gradients.


def test_a_device_that_hangs_does_not_keep_the_program_from_ending(
    record, device, monkeypatch, warnings_said
):
    monkeypatch.setattr(devices, "PATIENCE", 0.01)
    with record() as recorded:
        model, optimizer, criterion = setup()
        losses = train(model, optimizer, criterion, loader(2))
        device.held = True
        train(model, optimizer, criterion, loader(3))
    assert recorded.counts == {"train": 5} and recorded.values("loss")[:1] == losses[:1]
    assert set(recorded.numbers("loss") + recorded.numbers("grad_norm")) <= {0, 1}
    assert ["has not finished its work" in each for each in warnings_said()] == [True]


def test_a_device_clock_that_runs_fast_does_not_carry_moments_into_the_future(monkeypatch):
    class Reached(int):
        def since(self, earlier):
            return (self - earlier) * 1.00005

    clock, step, second = devices.Clock(torch.device("cpu")), Step(0), 10**9
    monkeypatch.setattr(devices, "now", lambda: 10**6 * second)
    for at in range(0, 3600 * second, second):  # It is idle, and so reaches each when it is queued.
        clock.place(step, Reached(at), at)
    assert step.device_times[at] == at


def test_a_step_that_never_ends_holds_a_bounded_number_of_scalars(record, device, monkeypatch):
    monkeypatch.setattr(devices, "MOST_UNSTORED", 16)
    with record() as recorded, otel_ml.step():
        otel_ml.save_scalar("first", torch.tensor(-1.0))
        for number in range(100):
            otel_ml.save_scalar("last", torch.tensor(float(number)))
        assert len(active.run.current().late) < 16
    assert (recorded.values("first"), recorded.values("last")) == ([-1], [99])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_frees_no_event_or_pinned_memory(device):
    moment = _torch_streams.fetch(torch.ones(1))
    buffer, child = weakref.ref(moment.brings), os.fork()
    del moment
    if not child:
        gc.collect()
        os._exit(buffer() is None)
    assert os.waitpid(child, 0)[1] == 0 and buffer() is None


def test_a_meta_tensor_is_no_accelerator():
    seen = devices.Devices()
    assert not seen.use(torch.empty(1, device="meta")) and not seen.any


def launches(work, number):
    tensors, operations = torch.randn(20_011).tensor_split(number), Operations()
    with operations.counting():
        work(list(tensors))
    return operations.counts.total()


def unscale(gradients):
    found = [(str(place), each, ()) for place, each in enumerate(gradients)]
    return [copy for group in capture._unscaled(found, torch.tensor(4.0)) for _, copy, _ in group]


@pytest.mark.parametrize("work", [fingerprints.hash_on_device, unscale])
def test_launches_do_not_grow_with_the_number_of_parameters(work):
    assert 0 < launches(work, 3) == launches(work, 300)


def test_gradients_are_unscaled_in_groups(monkeypatch):
    monkeypatch.setattr(capture, "_UNSCALED_AT_ONCE", 10)
    gradients = [torch.ones(size) * size for size in (4, 4, 30, 1)] + [torch.ones(3).half()]
    assert [each.tolist() for each in unscale(gradients)] == [(each / 4).tolist() for each in gradients]


def test_a_hash_does_not_depend_on_the_tensors_beside_it(monkeypatch):
    tensors = [torch.randn(5000), torch.randn(3).half(), torch.empty(0), torch.randn(40, 70), torch.randn(1)]
    alone = [fingerprints.hash_on_device([each]).item() for each in tensors]
    monkeypatch.setattr(_torch_packs, "PACK_SIZE", 2048)
    assert fingerprints.hash_on_device(tensors).tolist() == alone
    rows = torch.randn(2, 1024)
    assert len(set(fingerprints.hash_on_device([rows, rows.flip(0)]).tolist())) == 2


def test_a_marked_replay_of_a_graph_takes_the_devices_time(record, device, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: device.launch(KERNEL))
    with record() as recorded:
        model, optimizer, criterion = setup()
        train(model, optimizer, criterion, loader(1))
        otel_ml.watch(model)
        for number in otel_ml.steps(range(4)):
            torch.cuda.CUDAGraph.replay(None)
            otel_ml.save_scalar("loss", torch.tensor(float(number)))
    assert recorded.values("loss")[1:] == [0, 1, 2, 3]
    assert (recorded.durations()[1:] >= KERNEL * 0.99).all()
    assert recorded.summary("gradient/Net_fc1.weight", 2).count == 32


def test_when_too_many_steps_wait_the_device_keeps_some_to_work_on(record, device, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_WAITING", 4)
    monkeypatch.setattr(devices.Arrival, "ready", lambda arrival: False)
    with record() as recorded:
        for number in range(5):
            with otel_ml.step():
                otel_ml.save_scalar("loss", torch.tensor(float(number)))
        assert len(active.run.recorder._waiting) == 2
    assert recorded.values("loss") == [0, 1, 2, 3, 4]
