"""Steps and phases that are marked by hand take over from the adapter's, and nothing counts twice."""

import pytest
import torch
from pytest import approx

import otel_ml
from otel_ml.testing import capture
from tests.adapters.pytorch.nets import PARAMETERS, data, evaluate, loader, setup, train


@pytest.mark.parametrize("how", ["steps", "step", "optimizer outside"])
def test_marked_steps_get_the_adapters_phases_and_values(record, how):
    losses = []
    with record() as recorded:
        model, optimizer, criterion = setup()
        if how == "steps":
            losses = train(model, optimizer, criterion, otel_ml.steps(loader(4)))
        for x, y in loader(4) if how != "steps" else ():
            with otel_ml.step():
                (loss := criterion(model(x), y)).backward()
                losses.append(loss.item())
                if how == "step":
                    optimizer.step()
            if how == "optimizer outside":
                optimizer.step()
    assert recorded.counts == {"train": 4}
    assert recorded.values("loss") == losses
    assert recorded.values("batch_size") == [8] * 4
    assert all(
        (recorded.phases()[name][1:] > 0).all() for name in ("data", "forward", "backward", "optimizer")
    )
    assert recorded.run.tensor("gradient/Net_fc1.weight").steps("train") == [0, 2]
    table = recorded.run.step_table("train")
    assert (table.starts[1:] == (table.starts + table.durations)[:-1]).all()


def test_a_marked_step_may_hold_several_updates(record):
    with record() as recorded:
        made = setup()
        with otel_ml.step():
            losses = train(*made, loader(3))
    assert recorded.values("loss") == approx([sum(losses)])


def test_a_marked_phase_outranks_the_adapters(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        for x, y in otel_ml.steps(loader(2)):
            with otel_ml.phase("student"):
                loss = criterion(model(x), y)
            with otel_ml.phase("backward"):
                loss.backward()
            optimizer.step()
    assert set(recorded.phases()) == {"data", "student", "backward", "optimizer", "other"}
    assert [span["name"] for span in recorded.spans] == [
        "data",
        "student",
        "backward",
        "optimizer",
        "train step",
    ] * 2


def test_phases_and_values_join_automatic_steps():
    with capture() as captured:
        model, optimizer, criterion = setup()
        with otel_ml.phase("epoch"):
            for index, (x, y) in enumerate(loader(4)):
                with otel_ml.phase("augment"):
                    captured.advance(1)
                otel_ml.save_tensor("batch", x)
                criterion(model(x), y).backward()
                with otel_ml.phase("update"):
                    optimizer.step()
                with otel_ml.phase("logging"):
                    otel_ml.save_scalar("index", torch.tensor(index))
    phases = dict.fromkeys(["data", "forward", "backward", "update", "logging", "other"], 0) | {"augment": 1}
    assert [step["phases"] for step in captured.steps()] == [phases] * 4
    assert captured.scalars()["index"] == {n: n for n in range(4)}
    assert list(captured.tensors()["batch"]) == [0, 2]


def test_a_marked_data_phase_begins_an_automatic_step():
    with capture() as captured:
        made = setup()
        for _ in range(3):
            with otel_ml.phase("data"):
                captured.advance(1)
            train(*made, [data()])
    assert [(step["start"], step["phases"]["data"]) for step in captured.steps()] == [(0, 1), (1, 1), (2, 1)]


def test_evaluation_that_is_not_marked_is_still_found():
    with capture() as captured:
        model, optimizer, criterion = setup()
        for batch in otel_ml.steps(loader(3)):
            train(model, optimizer, criterion, [batch])
            evaluate(model, lambda out, y: captured.advance(1) or criterion(out, y), loader(2))
        losses = evaluate(model, criterion, loader(1))
    assert [step["duration"] for step in captured.steps() + captured.steps("eval")] == [0] * 3 + [1] * 6 + [0]
    assert [span["end"] - span["start"] for span in captured.spans("train step")] == [2] * 3
    assert captured.scalars()["batch_size"] == {0: 8, 1: 8, 2: 8}
    assert [captured.scalars("eval")["loss"][6]] == losses


def test_marked_eval_steps_leave_training_automatic(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        for _ in range(2):
            train(model, optimizer, criterion, loader(3))
            losses = evaluate(model, criterion, otel_ml.steps(loader(2), mode="eval"))
    assert recorded.counts == {"train": 6, "eval": 4}
    assert recorded.values("loss", "eval")[2:] == losses


def test_a_watched_model_is_read_with_nothing_patched(record):
    with record(instrument=False) as recorded:
        model, optimizer, criterion = setup()
        otel_ml.watch(model)
        before = otel_ml.summarize(model.fc1.weight)
        train(model, optimizer, criterion, otel_ml.steps(loader(1)))
    assert recorded.run.tensor_names() == [*PARAMETERS, *(f"gradient/{name}" for name in PARAMETERS)]
    assert recorded.summary("Net_fc1.weight") == before
    assert set(recorded.phases()) == {"data", "other"}


def test_watching_what_is_no_model_warns_once(record, warnings_said):
    with record():
        otel_ml.watch("model")
        otel_ml.watch("model")
    assert warnings_said() == ["otel-ml: a str cannot be watched: it is no model of a framework that we know"]
