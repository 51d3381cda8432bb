"""The accelerator's path: its logic on a simulated device, and on a real one if there is one."""

import time

import pytest
import torch
from pytest import approx

from otel_ml.adapters.pytorch import devices
from otel_ml.recording import recorder
from tests.adapters.pytorch.nets import data, loader, setup, train

KERNEL = 0.02


class Device:
    """A queue of work that runs behind the host."""

    def __init__(self):
        self.free_at, self.waits = 0, 0

    def launch(self, seconds):
        self.free_at = max(self.free_at, time.perf_counter()) + seconds

    def record(self):
        return Event(self, max(self.free_at, time.perf_counter()))


class Event:
    def __init__(self, device, at):
        self.device, self.at = device, at

    def query(self):
        return time.perf_counter() >= self.at

    def synchronize(self):
        self.device.waits += 1
        while not self.query():
            time.sleep(0.001)

    def elapsed_time(self, later):
        assert self.query() and later.query()
        return (later.at - self.at) * 1000


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(devices, "on_host", lambda tensor: False)
    monkeypatch.setattr(devices, "make_clock", lambda _: devices.Clock(device.record, lambda: False))
    return device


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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_no_step_on_a_gpu_waits_for_it(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        model.cuda()
        x, y = (each.cuda() for each in data())
        losses = []
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(20):
                optimizer.zero_grad()
                losses.append(criterion(model(x), y))
                losses[-1].backward()
                optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert recorded.values("loss") == [loss.item() for loss in losses]
    assert recorded.summary("gradient/Net_fc1.weight").count == 32
