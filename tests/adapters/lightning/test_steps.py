"""Steps agree with the trainer's own count, however it is heard."""

import itertools
import json

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, IterableDataset

import otel_ml
from otel_ml.testing import capture
from tests.adapters.conformance import Trouble
from tests.adapters.lightning.modules import WAYS, Classifying, Gan, Lit, loader, trainer

every_way = pytest.mark.parametrize(("settings", "explicit"), WAYS.values(), ids=WAYS)
WEIGHT, GRADIENT = "Lit_net.0.weight", "gradient/Lit_net.0.weight"


@every_way
def test_accumulation_with_a_short_last_group(record, settings, explicit):
    model = Lit()  # Made before the run, so nobody saw that `net` is part of it.
    first = model.net[0].weight.detach().clone()
    with record(save_interval=1, **settings) as recorded:
        fitting = trainer(explicit=explicit, max_epochs=2, accumulate_grad_batches=4, gradient_clip_val=0.01)
        fitting.fit(model, loader(9.5))
    assert recorded.counts == {"train": fitting.global_step} == {"train": 6}
    assert dict(zip(recorded.numbers("loss"), recorded.values("loss"), strict=True)) == model.losses
    assert recorded.values("batch_size") == [16, 16, 6] * 2
    assert recorded.values("learning_rate") == [0.1] * 6
    assert recorded.summary(WEIGHT) == otel_ml.summarize(first)
    for step, gradient in model.gradients.items():
        assert recorded.summary(GRADIENT, step) == otel_ml.summarize(gradient)
    assert min(recorded.values("grad_norm")) > 0.02
    assert all((recorded.phases()[name] > 0).all() for name in ("data", "forward", "backward", "optimizer"))


@every_way
def test_the_older_package_is_recorded_too(record, settings, explicit):
    class Old(Classifying, pytorch_lightning.LightningModule):
        pass

    with record(**settings) as recorded:
        trainer(explicit=explicit, package=pytorch_lightning).fit(model := Old(), loader(3), loader(2))
    assert recorded.counts == {"train": 3, "eval": 2}
    assert recorded.values("loss") == list(model.losses.values())


@every_way
@pytest.mark.parametrize("kind", [Lit, Gan])
def test_a_resumed_training_goes_on_counting(record, settings, explicit, kind):
    accumulate = 2 if kind is Lit else 1
    (before := trainer(accumulate_grad_batches=accumulate)).fit(kind(), loader(3 * accumulate))
    before.save_checkpoint("saved.ckpt")
    with record(**settings) as recorded:
        resumed = trainer(explicit=explicit, max_epochs=2, accumulate_grad_batches=accumulate)
        resumed.fit(kind(), loader(3 * accumulate), ckpt_path="saved.ckpt")
    assert recorded.numbers("loss") == recorded.traced() == [3, 4, 5]


def test_resuming_in_the_middle_of_an_epoch(record):
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer(saving, accumulate_grad_batches=2).fit(Lit(), loader(10))
    with record() as recorded:
        trainer(accumulate_grad_batches=2).fit(model := Lit(), loader(10), ckpt_path="step=2.ckpt")
    assert recorded.numbers("loss") == list(model.losses) == [2, 3, 4]


@every_way
def test_validation_amid_a_step_is_not_charged_to_it(settings, explicit):
    slow = LambdaCallback(on_validation_epoch_end=lambda *_: captured.advance(1))
    with capture(**settings) as captured:
        fitting = trainer(slow, explicit=explicit, accumulate_grad_batches=2, val_check_interval=3)
        fitting.fit(model := Lit(), loader(8), loader(1.5))
    for mode in ("train", "eval"):  # The sanity check is not among them.
        assert [step["duration"] for step in captured.steps(mode)] == [0] * 4
    training, validation = captured.scalars(), captured.scalars("eval")
    assert (training["loss"], list(validation["loss"].values())) == (model.losses, model.eval_losses)
    assert list(training["batch_size"].values()) == [8] * 4
    assert list(validation["batch_size"].values()) == [4, 2] * 2


@every_way
def test_validate_test_and_predict(record, settings, explicit):
    with record(**settings) as recorded:
        running, model = trainer(explicit=explicit), Lit()
        running.validate(model, loader(2), verbose=False)
        running.test(model, [loader(1), loader(2)], verbose=False)
        running.predict(model, loader(2.5))
    assert recorded.counts == {"eval": 5, "predict": 3}
    assert recorded.values("loss", "eval") == model.eval_losses
    assert recorded.values("batch_size", "predict") == [4, 4, 2]
    assert set(recorded.phases("predict")) == {"data", "forward", "other"}
    assert recorded.summary(WEIGHT, mode="predict") == otel_ml.summarize(model.net[0].weight)


@every_way
def test_optimizers_that_take_turns_share_a_step(record, settings, explicit):
    with record(save_interval=1, **settings) as recorded:
        trainer(explicit=explicit).fit(model := Gan(), loader(3))
    assert recorded.numbers("loss") == [0, 1, 2]
    assert recorded.values("loss") == model.losses
    for step, (judge, maker) in enumerate(model.gradients):
        assert recorded.summary("gradient/Gan_judge.weight", step) == otel_ml.summarize(judge)
        assert recorded.summary("gradient/Gan_maker.weight", step) == otel_ml.summarize(maker)


@pytest.mark.parametrize("wrapped", [True, False])
def test_accumulation_by_hand_may_cross_epochs(record, wrapped):
    class Manual(Lit):
        automatic_optimization = False
        batches = 0

        def training_step(self, batch):
            self.manual_backward(self.loss(batch))
            self.batches += 1
            if self.batches % 2 == 0:
                self.optimizers(use_pl_optimizer=wrapped).step()
                self.zero_grad()

    with record() as recorded:
        trainer(max_epochs=3).fit(Manual(), loader(3))
    assert recorded.values("batch_size") == [8] * 4  # The ninth batch had no update.


def test_a_module_with_no_optimizer_has_a_step_for_each_batch(record):
    class Counting(Lit):
        automatic_optimization = False

        def training_step(self, batch):
            self.net(batch[0])

        def configure_optimizers(self):
            return None

    with record() as recorded:
        trainer().fit(Counting(), loader(3))
    assert recorded.counts == {"train": 3}


def test_a_closure_that_is_run_again_is_one_step(record):
    class Searching(Lit):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    with record() as recorded:
        trainer().fit(model := Searching(), loader(2))
    assert recorded.values("loss") == list(model.losses.values())
    assert recorded.values("batch_size") == [4, 4]


@every_way
def test_a_loss_scalers_factor_is_taken_out(record, settings, explicit):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-22)
    with record(save_interval=1, **settings) as recorded:
        scaling = MixedPrecision("16-mixed", "cpu", scaler)
        trainer(explicit=explicit, plugins=scaling, accumulate_grad_batches=2).fit(model := Lit(), loader(6))
    assert recorded.values("loss") == list(model.losses.values())
    assert [span["ml.step"] for span in recorded.spans if span.get("ml.step.skipped")] == [0]
    assert recorded.summary(GRADIENT, 2) == otel_ml.summarize(model.gradients[2])


def test_bfloat16(record):
    with record() as recorded:
        trainer(precision="bf16-mixed").fit(model := Lit(), loader(3), loader(1))
    assert recorded.values("loss") == list(model.losses.values())
    assert recorded.values("loss", "eval") == model.eval_losses


def test_skipped_batches(record):
    class Skipping(Lit):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 5 else None

        def training_step(self, batch, batch_idx):
            return None if batch_idx in (2, 3) else super().training_step(batch)

    with record() as recorded:
        (fitting := trainer(max_epochs=2, accumulate_grad_batches=2)).fit(model := Skipping(), loader(8))
    assert recorded.counts == {"train": fitting.global_step} == {"train": 4}
    assert recorded.numbers("loss") == [0, 2]
    assert recorded.values("loss")[0] == model.losses[0]
    assert recorded.values("batch_size") == [8] * 4


@every_way
def test_early_stopping(record, settings, explicit):
    with record(**settings) as recorded:
        stopping = EarlyStopping("val_loss", min_delta=10, patience=1)
        trainer(stopping, explicit=explicit, max_epochs=9).fit(Lit(), loader(3), loader(1))
    assert recorded.counts == {"train": 6, "eval": 2}


@every_way
@pytest.mark.parametrize(("hook", "name"), [("training_step", "train"), ("validation_step", "eval")])
def test_an_error_marks_its_step_and_lets_go(record, settings, explicit, hook, name):
    def fail(self, batch, batch_idx):
        if batch_idx == 1:
            raise Trouble
        return self.loss(batch)

    with record(**settings) as recorded:
        with pytest.raises(Trouble):
            fitting = trainer(ModelCheckpoint(), explicit=explicit, num_sanity_val_steps=0)
            fitting.fit(type("Failing", (Lit,), {hook: fail})(), loader(2), loader(2))
        with otel_ml.step():
            pass
    failed = [span for span in recorded.spans if span.get("error.type") == "Trouble"]
    assert [(span["name"], span["ml.step"]) for span in failed if "ml.phase" not in span] == [
        (f"{name} step", 1)
    ]
    assert recorded.traced() == [0, 1, 2]


def test_a_plain_loop_is_recorded_after_a_fit(record):
    with record() as recorded:
        trainer().fit(model := Lit(), loader(2))
        optimizer = model.configure_optimizers()
        for batch in loader(3):
            model.loss(batch).backward()
            optimizer.step()
    assert recorded.numbers("loss") == [0, 1, 2, 3, 4]


def test_the_tuners_trials_are_no_steps(record):
    with record() as recorded:
        fitting, model = trainer(), Lit()
        model.lr = 0.1
        Tuner(fitting).lr_find(model, loader(3), num_training=3, update_attr=False)
        model.losses.clear()
        fitting.fit(model, loader(3))
    assert recorded.numbers("loss") == list(model.losses) == [0, 1, 2]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(loader(5).dataset[index] for index in range(18))


class Feeding(Lit):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


@pytest.mark.parametrize(
    ("kind", "data"), [(Lit, lambda: DataLoader(Stream(), 4)), (Feeding, lambda: loader(4.5))]
)
def test_batches_that_are_fetched_ahead_or_by_the_module(record, kind, data):
    with record() as recorded:
        trainer(max_epochs=2).fit(model := kind(), data())
    assert recorded.values("loss") == list(model.losses.values())
    assert recorded.values("batch_size") == [4, 4, 4, 4, 2] * 2


@every_way
def test_the_wait_for_data_belongs_to_the_step_that_uses_it(settings, explicit):
    with capture(**settings) as captured:
        fitting = trainer(explicit=explicit, max_epochs=2, accumulate_grad_batches=2)
        fitting.fit(
            Lit(), loader(3, wait=lambda: captured.advance(3)), loader(2, wait=lambda: captured.advance(2))
        )
    assert [step["phases"]["data"] for step in captured.steps()] == [6, 3] * 2
    assert [step["phases"]["data"] for step in captured.steps("eval")] == [2] * 4


def test_the_wait_for_any_iterable_is_measured():
    def batches():
        for batch in loader(3):
            captured.advance(1)
            yield batch

    with capture() as captured:
        trainer().fit(Lit(), batches())
    assert sum(step["phases"].get("data", 0) for step in captured.steps()) == 3


def test_phases_are_the_steps_children_and_no_time_goes_missing(record):
    with record() as recorded:
        trainer().fit(Lit(), loader(3))
    steps = sorted((s for s in recorded.spans if s["name"] == "train step"), key=lambda s: s["ml.step"])
    for step in steps[1:]:
        children = [span["name"] for span in recorded.spans if span.get("parentSpanId") == step["spanId"]]
        assert children == ["data", "forward", "backward", "optimizer"]
    assert all(a["endTimeUnixNano"] == b["startTimeUnixNano"] for a, b in itertools.pairwise(steps))


def slow_to_save(captured):
    model = Lit()
    model.on_save_checkpoint = lambda checkpoint: captured.advance(1)
    return model


def saving_times(captured):
    return {
        step["step"]: step["phases"]["checkpoint"]
        for step in captured.steps()
        if "checkpoint" in step["phases"]
    }


@pytest.mark.parametrize(
    ("saving", "validates", "steps"),
    [({"every_n_train_steps": 2}, False, [1, 3, 5]), ({}, False, [2, 5]), ({}, True, [3, 5])],
    ids=["by-steps", "by-epochs", "after-validation"],
)
def test_checkpoints_are_a_phase(saving, validates, steps):
    slow = LambdaCallback(on_train_epoch_end=lambda *_: captured.advance(10))
    with capture() as captured:
        saves = ModelCheckpoint(**saving, save_on_train_epoch_end=not (validates or saving))
        trainer(slow, saves, max_epochs=2).fit(
            slow_to_save(captured), loader(3), loader(1) if validates else None
        )
    assert saving_times(captured) == dict.fromkeys(steps, 1)
    assert [step["duration"] for step in captured.steps()] == [int(number in steps) for number in range(6)]


def test_a_callback_alone_sees_checkpoints():
    with capture(instrument=False) as captured:
        trainer(ModelCheckpoint(), explicit=True, max_epochs=2).fit(
            slow_to_save(captured), loader(3), loader(1)
        )
    assert [number for number, seconds in saving_times(captured).items() if seconds == 1] == [3, 5]


def test_steps_that_the_user_marks_do_not_count_twice(record):
    class Marking(Lit):
        @otel_ml.step
        def training_step(self, batch):
            with otel_ml.phase("mine"):
                otel_ml.save_scalar("number", self.global_step)
            return super().training_step(batch)

    with record() as recorded:
        trainer().fit(Marking(), loader(3))
    assert recorded.numbers("number") == recorded.values("number") == recorded.traced() == [0, 1, 2]
    assert "mine" in recorded.phases()


def test_each_step_has_one_marker_in_a_profile(record):
    with record(), torch.profiler.profile() as profile:
        trainer(accumulate_grad_batches=2).fit(Lit(), loader(4), loader(1))
    markers = [each.name for each in profile.events() if each.name.startswith(("train ", "eval "))]
    assert markers == ["train step 0", "train step 1", "eval step 0"]


@every_way
def test_steps_are_profiled_on_request(record, settings, explicit):
    with record(profile_steps="1-2", **settings) as recorded:
        trainer(explicit=explicit, accumulate_grad_batches=2, max_epochs=2).fit(Lit(), loader(4), loader(1))
    files = {span["ml.step"]: span["ml.profile.file"] for span in recorded.spans if "ml.profile.file" in span}
    (path,) = recorded.folder.glob("profiles/*/*")
    assert files == {1: str(path), 2: str(path)}
    names = [each.get("name", "") for each in json.loads(path.read_text())["traceEvents"]]
    assert [each for each in names if each.startswith("train ")] == ["train step 1", "train step 2"]


def test_the_trainers_own_profiler_is_left_alone(record, warnings_said, tmp_path):
    with record(profile_steps="0-3") as recorded:
        trainer(profiler=pl.profilers.PyTorchProfiler(tmp_path, "own")).fit(Lit(), loader(9))
    assert ["the trainer has a PyTorchProfiler" in each for each in warnings_said()] == [True]
    assert recorded.counts == {"train": 9} and list(tmp_path.glob("*.pt.trace.json"))


def test_tokens(record):
    class Reading(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(9, 2)

        def training_step(self, batch):
            return self.embed(batch["input_ids"] if isinstance(batch, dict) else batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    ids = torch.ones(10, 7, dtype=torch.long)
    with record() as recorded:
        for rows in (ids, [{"input_ids": row} for row in ids]):
            trainer(accumulate_grad_batches=2).fit(Reading(), DataLoader(rows, 4))
    assert recorded.values("tokens") == [56, 14] * 2
