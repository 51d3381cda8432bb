"""An eval or predict step is one batch, and its time is never a train step's."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import otel_ml
from otel_ml.testing import capture
from tests.adapters.pytorch.nets import Net, data, evaluate, loader, setup, train

either_way = pytest.mark.parametrize(
    "batches", [loader, lambda count: [data()] * count], ids=["loader", "list"]
)


def overlap(recorded):
    """Seconds of eval steps that also lie within a train step's duration."""
    train_steps, eval_steps = recorded.run.step_table("train"), recorded.run.step_table("eval")
    starts = [*train_steps.starts, *eval_steps.starts]
    spans = [span for span in recorded.spans if span["name"].endswith(" step")]
    whole = max(int(span["endTimeUnixNano"]) for span in spans) - min(starts)
    return (train_steps.durations.sum() + eval_steps.durations.sum() - whole) / 1e9


@either_way
def test_all_three_modes(record, batches):
    train_losses, eval_losses = [], []
    with record() as recorded:
        model, optimizer, criterion = setup()
        for _ in range(2):
            train_losses += train(model, optimizer, criterion, batches(3))
            eval_losses += evaluate(model, criterion, batches(2))
        with torch.inference_mode():
            for x in DataLoader(data(15)[0], 3) if batches is loader else data(15)[0].split(3):
                model.eval()(x)
    assert recorded.counts == {"train": 6, "eval": 4, "predict": 5}
    assert (recorded.values("loss"), recorded.values("loss", "eval")) == (train_losses, eval_losses)
    assert recorded.values("batch_size", "predict") == [3] * 5
    assert "loss" not in recorded.run.scalar_names("predict")
    assert set(recorded.phases("eval")) <= {"data", "forward", "other"}
    assert recorded.summary("Net_fc1.weight", 0, "predict") == otel_ml.summarize(model.fc1.weight)
    assert recorded.run.step_table("eval").global_steps.tolist() == [3, 4, 8, 9]
    assert overlap(recorded) <= 0


@either_way
@pytest.mark.parametrize("where", ["after the update", "between micro-batches", "before the update"])
def test_evaluation_inside_the_loop_is_not_charged_to_training(batches, where):
    def check(here):
        if here == where:
            model.eval()
            with torch.no_grad():
                for x, y in batches(2):
                    criterion(model(x), y)
                    captured.advance(1)
            model.train()

    with capture() as captured:
        model, optimizer, criterion = setup()
        for index, (x, y) in enumerate(batches(6)):
            criterion(model(x), y).backward()
            if index % 2:
                check("before the update")
                optimizer.step()
                check("after the update")
            else:
                check("between micro-batches")
        train(model, optimizer, criterion, batches(1))
    assert [step["duration"] for step in captured.steps() + captured.steps("eval")] == [0] * 4 + [1] * 6


@either_way
@pytest.mark.parametrize(("set_eval", "no_grad"), [(True, True), (True, False), (False, True)])
def test_evaluation_with_no_loss_module_is_still_evaluation(record, batches, set_eval, no_grad):
    with record() as recorded:
        model, optimizer, criterion = setup()
        for _ in range(3):
            train(model.train(), optimizer, criterion, batches(2))
            with torch.set_grad_enabled(not no_grad):
                for x, y in batches(2):
                    (model.train(not set_eval)(x).argmax(1) == y).sum()
    assert recorded.counts == {"train": 6, "eval": 6}
    assert recorded.values("batch_size") == [8] * 6


def test_a_loader_with_no_backward_pass_is_evaluation_even_in_training_mode(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        for _ in range(2):
            train(model, optimizer, criterion, loader(2))
            losses = [criterion(model(x), y).item() for x, y in loader(3)]
    assert recorded.counts == {"train": 4, "eval": 6}
    assert recorded.values("loss", "eval")[3:] == losses


@either_way
def test_training_in_evaluation_mode_is_still_training(record, batches):
    with record() as recorded:
        model, optimizer, criterion = setup()
        for _ in range(2):
            train(model.eval(), optimizer, criterion, batches(3))
            evaluate(model, criterion, batches(1))
    assert recorded.counts == {"train": 6, "eval": 2}


@either_way
@pytest.mark.parametrize("no_grad", [True, False])
def test_a_program_that_never_trains_predicts(tmp_path, batches, no_grad):
    from tests.recorded import Recorded, python

    script = f"""
        import torch
        from tests.adapters.pytorch.nets import Net, data, loader
        model = Net()
        with torch.set_grad_enabled({not no_grad}):
            for x, _ in {"loader(4)" if batches is loader else "[data()] * 4"}:
                model(x)
    """
    python(script, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR="run")
    assert Recorded(tmp_path / "run").counts == {"predict": 4}


def test_several_models_and_repeated_calls_on_one_batch_are_one_step(record):
    with record() as recorded, torch.no_grad():
        encoder, decoder = nn.Linear(4, 2), nn.Linear(2, 2)
        for x in DataLoader(data(12)[0], 4):
            state = encoder(x)
            for _ in range(5):
                state = nn.Softmax(1)(decoder(state))
    assert recorded.counts == {"predict": 3}


class Scoring(Net):
    def forward(self, x, y):
        return {"loss": nn.CrossEntropyLoss()(super().forward(x), y)}


def test_a_loss_module_inside_the_model_gives_the_eval_loss(record):
    with record() as recorded, torch.no_grad():
        model = Scoring().eval()
        losses = [model(x, y)["loss"].item() for x, y in loader(3)]
    assert recorded.values("loss", "eval") == losses


def test_a_checkpoint_after_evaluation_is_kept(record, tmp_path):
    with record() as recorded:
        model, optimizer, criterion = setup()
        for _ in range(2):
            train(model, optimizer, criterion, loader(2))
            evaluate(model, criterion, loader(1))
            torch.save(model, tmp_path / "model.pt")
    assert (recorded.phases()["checkpoint"] > 0).tolist() == [False, False, True, False]
    assert (recorded.phases("eval")["checkpoint"] > 0).tolist() == [False, True]


def test_each_thread_has_its_own_steps(record):
    def serve():
        with torch.no_grad():
            for _ in range(20):
                model(torch.ones(2, 4))

    with record() as recorded:
        model = Net().eval()
        threads = [threading.Thread(target=serve) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert recorded.run.step_table("predict").steps.tolist() == list(range(80))


def test_what_never_runs_a_model_records_nothing(record, tmp_path):
    with record() as recorded:
        list(loader(3))
        nn.ReLU()(torch.ones(2))
        nn.Linear(2, 2, device="meta")(torch.ones(2, 2, device="meta")).sum().backward()
        torch.save(torch.ones(2), tmp_path / "cache.pt")
    assert not recorded.folder.exists()


def test_a_request_is_not_charged_for_the_filing_of_the_one_before(tmp_path):
    from tests.recorded import python

    script = """
        import torch
        from otel_ml.recording.recorder import Recorder
        from otel_ml.testing import capture
        model, finish = torch.nn.Linear(2, 2), Recorder.finish
        with capture() as captured, torch.no_grad():
            Recorder.finish = lambda *arguments: (captured.advance(1), finish(*arguments))
            for _ in range(3):
                model(torch.ones(1, 2))
        print([step["duration"] for step in captured.steps("predict")])
    """
    assert python(script, tmp_path).stdout == "[0.0, 0.0, 0.0]\n"
