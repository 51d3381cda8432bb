"""The fast path for a loop that repeats itself records exactly what the ordinary one does."""

import contextlib
import random

import pytest
import torch

import otel_ml
from otel_ml.adapters.pytorch import steady
from otel_ml.recording import active
from otel_ml.recording.loop import Loop
from tests.adapters.pytorch.nets import data, evaluate, loader, setup


class Trouble(Exception):
    pass


def fail(*anything):
    raise Trouble


def program(seed, with_loader, folder):
    """A plain loop, which now and then does something else at some point of its round."""
    chance = random.Random(seed)
    model, optimizer, criterion = setup(torch.optim.AdamW)
    x, y = data()
    oddities = [
        lambda: otel_ml.save_scalar("saved", chance.random()),
        lambda: evaluate(model, criterion, loader(2)),
        lambda: criterion(model(x), y),
        lambda: criterion(model(x), y).backward(),
        lambda: torch.save({}, folder / "checkpoint"),
        lambda: otel_ml.step("eval")(lambda: None)(),
        otel_ml.phase("aside")(lambda: None),
        optimizer.zero_grad,
        optimizer.step,
        lambda: active.run.recorder.tick(),
        fail,
    ]
    nested = [oddities[0], oddities[-2], fail]

    def sometimes(choices=oddities):
        if chance.random() < 0.012:
            chance.choice(choices)()

    model.fc2.register_forward_hook(lambda *anything: sometimes(nested))
    criterion.register_forward_hook(lambda *anything: sometimes(nested))
    model.fc1.bias.register_hook(lambda gradient: sometimes(nested))
    optimizer.register_step_post_hook(lambda *anything: sometimes(nested))
    if seed >= 8:
        criterion = torch.nn.functional.cross_entropy
    for _ in range(3):
        batches = torch.utils.data.DataLoader(loader(50).dataset, 7) if with_loader else [(x, y)] * 58
        for inputs, labels in batches:
            with contextlib.suppress(Trouble):
                sometimes()
                optimizer.zero_grad()
                output = model(inputs)
                sometimes()
                loss = criterion(output, labels)
                sometimes()
                loss.backward()
                sometimes()
                if seed % 2:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
            if chance.random() < 0.01:
                break


def outcome(recorded):
    run, found = recorded.run, {}
    for mode in recorded.counts:
        table = run.step_table(mode)
        found[mode] = {
            "adjoining": (table.starts[1:] == (table.starts + table.durations)[:-1]).tolist(),
            "numbers": [table.steps.tolist(), table.global_steps.tolist()],
            "flags": table.flags.tolist(),
            "phases": {name: (column >= 0).tolist() for name, column in table.phases.items()},
            "scalars": {name: [each.tolist() for each in series] for name, series in table.scalars.items()},
            "summarised": {
                name: run.tensor(name).summary_steps(mode) for name in run.summary_names(mode=mode)
            },
        }
    return found


@pytest.mark.parametrize("with_loader", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_whatever_interrupts_it_the_record_is_the_same(record, monkeypatch, tmp_path, seed, with_loader):
    at_once, repeated = [], Loop.repeated
    monkeypatch.setattr(
        Loop, "repeated", lambda loop, steps: (at_once.extend(steps.starts), repeated(loop, steps))
    )
    with record(save_interval=40) as fast:
        program(seed, with_loader, tmp_path)
    assert len(at_once) > 0.1 * fast.counts["train"]
    monkeypatch.setattr(steady.Steadying, "consider", lambda *arguments: None)
    with record(save_interval=40) as ordinary:
        program(seed, with_loader, tmp_path)
    assert outcome(fast) == outcome(ordinary)


def test_its_steps_reach_the_folder_while_it_runs(record):
    with record(save_interval=1000) as recorded:
        model, optimizer, criterion = setup()
        for number, (x, y) in enumerate(loader(30)):
            criterion(model(x), y).backward()
            optimizer.step()
            if number == 20:
                assert active.run.loops.thread.deferral.tape
                active.run.recorder.flush()
                assert recorded.counts == {"train": 20} and active.run.loops.thread.deferral.on
