"""A step that is over is in the folder, though a kill comes before anything says what it was."""

import pytest
import torch
from torch import nn

import otel_ml
from otel_ml.recording import active, recorder
from tests.faults.programs import eventually
from tests.recorded import Recorded

BATCH = torch.ones(4, 2)


def train(steps, model=None):
    model = model or nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in steps:
        optimizer.zero_grad()
        model(BATCH if isinstance(batch, int) else batch).sum().backward()
        optimizer.step()
    return model, optimizer


def plain():
    return train(range(30))


def from_a_loader():
    return train(torch.utils.data.DataLoader(torch.ones(30, 2)))


def with_no_optimizer():
    model = nn.Linear(2, 1)
    for _ in range(30):
        model(BATCH).sum().backward()
        with torch.no_grad():
            model.weight -= 0.01 * model.weight.grad
            model.bias -= 0.01 * model.bias.grad


def in_turns():
    maker, judge = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (judge, maker)]
    for _ in range(30):
        for optimizer in optimizers:
            judge(maker(BATCH)).sum().backward()
            optimizer.step()
    return optimizers


def then_inference():
    model, optimizer = plain()
    with torch.no_grad():
        for _ in range(7):
            model.eval()(BATCH)
    return model, optimizer


@pytest.fixture(autouse=True)
def overdue_at_once(monkeypatch):
    monkeypatch.setattr(recorder, "UNDECIDED_SECONDS", 0)


def file_now():
    active.run.recorder.tick()
    active.run.recorder.flush()


def contents(folder):
    recorded = Recorded(folder)
    return recorded.counts, recorded.numbers("loss"), recorded.values("loss"), recorded.values("batch_size")


@pytest.mark.parametrize("program", [plain, from_a_loader, with_no_optimizer, in_turns, then_inference])
def test_a_program_that_stands_still_has_filed_what_it_would_at_its_end(record, program):
    with record() as recorded:
        alive = program()
        file_now()
        meanwhile = contents(recorded.folder)
    del alive
    assert meanwhile == contents(recorded.folder) and meanwhile[0]["train"] == 30


def test_the_timer_files_them(record, monkeypatch):
    monkeypatch.setattr(recorder, "TICK_SECONDS", 0.05)
    with record() as recorded:
        plain()
        active.run.recorder.flush()
        eventually(lambda: Recorded(recorded.folder).counts == {"train": 30})


def test_what_comes_next_still_decides_and_a_live_reader_counts_nothing_twice(record):
    with record() as recorded:
        model, optimizer = plain()
        file_now()
        assert recorded.counts == {"train": 30}
        otel_ml.save_scalar("late", 1.0)
        with torch.no_grad():
            for _ in range(3):
                model.eval()(BATCH)
        file_now()
        assert recorded.counts == {"train": 30, "predict": 3}
        for _ in range(2):
            model.train()(BATCH).sum().backward()
            optimizer.step()
        active.run.recorder.flush()
        assert recorded.numbers("loss") == list(range(31))
    assert recorded.counts == {"train": 32, "eval": 3} and recorded.numbers("late") == [29]


def test_a_teachers_pass_is_not_taken_for_inference(record):
    with record() as recorded:
        alive = plain()
        with torch.no_grad():
            nn.Linear(2, 1).eval()(BATCH)
        file_now()
        assert recorded.counts == {"train": 30}
    del alive
