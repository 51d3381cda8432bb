"""Steps agree with the Trainer's own count, however it is heard."""

import itertools
import json

import pytest
import torch
import transformers
from torch.utils.data import IterableDataset
from transformers import EarlyStoppingCallback, TrainerCallback

import otel_ml
from otel_ml.testing import capture
from tests.adapters.conformance import Trouble
from tests.adapters.transformers.tiny import LENGTH, WAYS, Noting, Trainer, gpt, slowly, texts, trainer

every_way = pytest.mark.parametrize(("settings", "explicit"), WAYS.values(), ids=WAYS)
WEIGHT = "GPT2LMHeadModel_transformer.wte.weight"


def losses_of(recorded):
    return dict(zip(recorded.numbers("loss"), recorded.values("loss"), strict=True))


@every_way
def test_accumulation_with_a_short_last_group(record, settings, explicit):
    first = gpt().transformer.wte.weight
    with record(save_interval=1, **settings) as recorded:
        options = {"gradient_accumulation_steps": 4, "num_train_epochs": 2, "max_grad_norm": 0.01}
        (training := trainer(texts(9.5), explicit=explicit, logging_steps=1, **options)).train()
    assert recorded.counts == {"train": training.state.global_step} == {"train": 6}
    assert losses_of(recorded) == training.losses
    assert recorded.values("batch_size") == [16, 16, 6] * 2
    assert recorded.values("tokens") == [size * LENGTH for size in (16, 16, 6)] * 2
    assert recorded.summary(WEIGHT) == otel_ml.summarize(first)
    for step, gradient in training.gradients.items():
        assert recorded.summary(f"gradient/{WEIGHT}", step).l2 == pytest.approx(gradient.norm().item(), 1e-5)
    logs = training.state.log_history[:-1]
    assert recorded.values("grad_norm") == pytest.approx([each["grad_norm"] for each in logs], 1e-5)
    assert recorded.values("learning_rate") == [each["learning_rate"] for each in logs]
    assert all((recorded.phases()[name][:2] > 0).all() for name in ("data", "optimizer"))


@every_way
def test_a_resumed_training_goes_on_counting(record, settings, explicit):
    options = {"gradient_accumulation_steps": 2, "num_train_epochs": 2}
    (whole := trainer(texts(5), save_strategy="steps", save_steps=2, **options)).train()
    with record(**settings) as recorded:
        trainer(texts(5), explicit=explicit, **options).train("out/checkpoint-2")
    assert losses_of(recorded) == {number: whole.losses[number] for number in range(2, 6)}
    assert recorded.values("batch_size") == [4, 8, 8, 4]


@every_way
def test_evaluation_and_logs(record, settings, explicit):
    def measure(predictions):
        return {"answer": 42}

    with record(**settings) as recorded:
        options = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "logging_steps": 2}
        training = trainer(texts(4), texts(1.5), explicit=explicit, compute_metrics=measure, **options)
        training.train()
    history = training.state.log_history
    assert recorded.counts == {"train": 4, "eval": 6}
    assert losses_of(recorded) == training.losses
    assert recorded.numbers("logged_loss") == [1, 3]
    assert recorded.values("logged_loss") == [each["loss"] for each in history if "loss" in each]
    assert recorded.values("train_loss") == [history[-1]["train_loss"]]
    assert recorded.numbers("eval_answer", "eval") == [1, 3, 5]
    assert recorded.values("eval_loss", "eval") == [
        each["eval_loss"] for each in history if "eval_loss" in each
    ]
    if "transformers" not in str(settings) and settings.get("instrument", True):
        assert recorded.values("loss", "eval") == training.eval_losses
        assert recorded.values("batch_size", "eval") == [4, 2] * 3
        assert (recorded.phases("eval")["data"] > 0).all()


@every_way
def test_computing_metrics_is_charged_to_no_step(settings, explicit):
    def measure(predictions):
        captured.advance(1)
        return {}

    with capture(**settings) as captured:
        options = {"eval_strategy": "steps", "eval_steps": 2}
        trainer(texts(4), texts(1.5), explicit=explicit, compute_metrics=measure, **options).train()
    last_batches = captured.steps("eval")[1::2]  # For a callback, the first begins by the Trainer's clock.
    assert [step["duration"] for step in captured.steps() + last_batches] == [0] * 6
    assert captured.steps()[3]["start"] == 1


@pytest.mark.parametrize("way", ["automatic", "both", "callback", "without-torch"])
def test_evaluate_and_predict_by_themselves(record, way):
    settings, explicit = WAYS[way]
    with record(**settings) as recorded:
        running = trainer(explicit=explicit, data_collator=slowly(0.02))
        evaluated = running.evaluate({"a": texts(2), "b": texts(1)})
        predicted = running.predict(texts(2))
    assert recorded.counts == {"eval": 3, "predict": 2}
    assert recorded.numbers("eval_b_loss", "eval") == [2]
    assert recorded.values("eval_a_loss", "eval") == [evaluated["eval_a_loss"]]
    assert recorded.values("test_loss", "predict") == [predicted.metrics["test_loss"]]
    assert recorded.durations("predict")[0] >= 0.04  # Its loader keeps one batch ahead.


def test_a_callback_leaves_a_lone_evaluation_to_pytorchs_adapter(record):
    with record(disabled_adapters="transformers") as recorded:
        trainer(explicit=True).evaluate(texts(3))
    assert sum(recorded.counts.values()) == 3


def test_generation_is_one_step_for_each_batch(record):
    class Translating(Noting, transformers.Seq2SeqTrainer):
        pass

    config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    with record() as recorded:
        running = trainer(
            model=transformers.T5ForConditionalGeneration(config),
            kind=Translating,
            arguments=transformers.Seq2SeqTrainingArguments,
            predict_with_generate=True,
            generation_max_length=4,
        )
        running.evaluate(texts(2))
    assert recorded.counts == {"eval": 2}
    assert recorded.values("loss", "eval") == running.eval_losses
    assert "prediction_step" not in vars(Translating)
    assert not hasattr(Noting.prediction_step, "__wrapped__")


def test_the_trainers_loss_stands_over_a_loss_modules(record):
    class Doubling(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            outputs = model(inputs["input_ids"])
            loss = 2 * torch.nn.CrossEntropyLoss()(outputs.logits.transpose(1, 2), inputs["labels"])
            return (loss, outputs) if return_outputs else loss

    with record() as recorded:
        (training := trainer(texts(2), texts(2), kind=Doubling, eval_strategy="epoch")).train()
    assert losses_of(recorded) == training.losses
    assert recorded.values("loss", "eval") == training.eval_losses


@every_way
def test_the_wait_for_data_belongs_to_the_step_that_waited(record, settings, explicit):
    with record(**settings) as recorded:
        trainer(
            texts(7), explicit=explicit, data_collator=slowly(0.03), gradient_accumulation_steps=2
        ).train()
    assert (recorded.phases()["data"][:3] >= 0.06).all()
    assert recorded.phases()["data"].sum() >= 7 * 0.03


def test_no_time_goes_missing(record):
    with record() as recorded:
        trainer(texts(4), logging_steps=1).train()
    steps = sorted((s for s in recorded.spans if s["name"] == "train step"), key=lambda s: s["ml.step"])
    for step in steps[1:]:
        children = [span["name"] for span in recorded.spans if span.get("parentSpanId") == step["spanId"]]
        assert children == ["data", "forward", "backward", "optimizer"]
    assert all(a["endTimeUnixNano"] == b["startTimeUnixNano"] for a, b in itertools.pairwise(steps))


@pytest.mark.parametrize(
    ("way", "options", "steps"),
    [
        ("automatic", {"save_strategy": "steps", "save_steps": 2}, [1, 3, 5]),
        ("automatic", {"save_strategy": "epoch"}, [2, 5]),
        ("automatic", {"save_strategy": "epoch", "eval_strategy": "epoch"}, [3, 5]),
        ("callback", {"save_strategy": "steps", "save_steps": 2}, [2, 4, 5]),
        ("callback", {"save_strategy": "epoch", "eval_strategy": "epoch"}, [3, 5]),
    ],
)
def test_checkpoints_are_a_phase(monkeypatch, way, options, steps):
    settings, explicit = WAYS[way]
    model, save = gpt(), transformers.PreTrainedModel.save_pretrained
    monkeypatch.setattr(type(model), "save_pretrained", lambda *a, **k: (captured.advance(1), save(*a, **k)))
    with capture(**settings) as captured:
        options = {**options, "num_train_epochs": 2, "save_only_model": True}
        trainer(texts(3), texts(1), model=model, explicit=explicit, **options).train()
    saved = [step["phases"].get("checkpoint") for step in captured.steps()]
    assert saved == [1 if number in steps else None for number in range(6)]


@every_way
def test_early_stopping(record, settings, explicit):
    options = {"eval_strategy": "epoch", "save_strategy": "best", "metric_for_best_model": "loss"}
    with record(**settings) as recorded:
        stopping = [EarlyStoppingCallback(1, 10.0)]
        trainer(
            texts(2), texts(1), explicit=explicit, callbacks=stopping, num_train_epochs=9, **options
        ).train()
    assert recorded.counts == {"train": 4, "eval": 2}


def test_micro_batches_that_no_update_follows_are_no_step(record):
    class Stopping(TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 2

    with record() as recorded:
        (training := trainer(texts(8), callbacks=[Stopping], gradient_accumulation_steps=2)).train()
    assert recorded.counts == {"train": training.state.global_step} == {"train": 2}


def test_a_stream_that_runs_out_begins_again(record):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(texts(3))

    with record() as recorded:
        (training := trainer(Stream(), max_steps=5, gradient_accumulation_steps=2)).train()
    assert losses_of(recorded) == training.losses
    assert recorded.values("batch_size") == [8, 4, 8, 4, 8]


@pytest.mark.parametrize("options", [{"bf16": True}, {"activation_checkpointing": True}], ids=str)
def test_ways_to_save_memory(record, options):
    with record(save_interval=1) as recorded:
        (training := trainer(texts(4), gradient_accumulation_steps=2, **options)).train()
    assert losses_of(recorded) == training.losses
    assert recorded.summary(f"gradient/{WEIGHT}", 1) == otel_ml.summarize(training.gradients[1])


def test_an_error_marks_its_step_and_lets_go(record):
    def fail(number):
        if number == 1:
            raise Trouble

    with record() as recorded:
        training = trainer(texts(3))
        training.on_batch = fail
        with pytest.raises(Trouble):
            training.train()
        with pytest.raises(IndexError):
            training.evaluate([{"input_ids": torch.tensor([99]), "labels": torch.tensor([0])}])
        model, optimizer = training.model.train(), torch.optim.SGD(training.model.parameters())
        model(**transformers.default_data_collator(texts(1))).loss.backward()
        optimizer.step()
    steps = [span for span in recorded.spans if span["name"].endswith(" step")]
    assert sorted((span["ml.mode"], span["ml.step"], span.get("error.type", "")) for span in steps) == [
        ("eval", 0, "IndexError"),
        ("train", 0, ""),
        ("train", 1, "Trouble"),
        ("train", 2, ""),
    ]


def test_a_callback_recovers_from_an_error_that_it_was_not_told_of(record):
    with record(instrument=False) as recorded:
        training = trainer(texts(3), explicit=True)
        training.on_batch = lambda number: 1 / (number - 1)
        with pytest.raises(ZeroDivisionError):
            training.train()
        (again := trainer(texts(2), explicit=True)).train()
    assert recorded.values("loss") == [training.losses[0], *again.losses.values()]


def test_a_subclass_with_a_loop_of_its_own_is_left_to_pytorchs_adapter(record):
    class Own(Trainer):
        def train(self):
            self.callback_handler.on_train_begin(self.args, self.state, self.control)
            optimizer = torch.optim.SGD(self.model.parameters())
            for number in range(3):
                self.model(**transformers.default_data_collator(texts(1))).loss.backward()
                optimizer.step()
                self.log({"reward": number})

    with record() as recorded:
        trainer(kind=Own).train()
    assert recorded.numbers("loss") == recorded.numbers("reward") == recorded.values("reward") == [0, 1, 2]


@every_way
def test_a_loss_scalers_overflow_is_a_skipped_step(record, settings, explicit, warnings_said):
    with record(save_interval=1, **settings) as recorded:
        training = trainer(texts(3), explicit=explicit, logging_steps=1, max_grad_norm=0.01)
        # Accelerate makes a scaler only for an accelerator.
        training.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-120)
        training.accelerator.unscale_gradients = lambda: training.accelerator.scaler.unscale_(
            training.optimizer.optimizer
        )
        training.model.transformer.wte.weight.register_hook(lambda gradient: gradient * 1e3)
        training.train()
    assert losses_of(recorded) == training.losses
    assert [span["ml.step"] for span in recorded.spans if span.get("ml.step.skipped")] == [0]
    unscaled = training.gradients[2].norm().item() / 2**7
    assert recorded.summary(f"gradient/{WEIGHT}", 2).l2 == pytest.approx(unscaled, 1e-5)
    assert not warnings_said()


def test_each_step_has_one_marker_in_a_profile(record):
    with record(), torch.profiler.profile() as profile:
        trainer(texts(4), gradient_accumulation_steps=2).train()
    markers = [each.name for each in profile.events() if each.name.startswith("train ")]
    assert markers == ["train step 0", "train step 1"]


@every_way
def test_steps_are_profiled_on_request(record, settings, explicit):
    with record(profile_steps="1-2", **settings) as recorded:
        trainer(texts(4), explicit=explicit, gradient_accumulation_steps=2, num_train_epochs=2).train()
    files = {span["ml.step"]: span["ml.profile.file"] for span in recorded.spans if "ml.profile.file" in span}
    (path,) = recorded.folder.glob("profiles/*/*")
    assert files == {1: str(path), 2: str(path)}
    names = [each.get("name", "") for each in json.loads(path.read_text())["traceEvents"]]
    assert [each for each in names if each.startswith("train ")] == ["train step 1", "train step 2"]


def test_an_evaluation_that_a_callback_asks_for(record):
    class Asking(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                training.predict(texts(2))
            otel_ml.save_scalar("mine", state.global_step)

    with record() as recorded:
        (training := trainer(texts(3), callbacks=[Asking], logging_steps=1)).train()
    assert recorded.counts == {"train": 3, "predict": 2}
    assert recorded.numbers("logged_loss") == [0, 1, 2]
    assert recorded.values("mine") == [1, 3]
    assert recorded.values("mine", "predict") == [2]
