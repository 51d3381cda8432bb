"""Tiny models, and a Trainer that notes what it really did."""

import time

import torch
import transformers
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PrinterCallback,
    TrainingArguments,
    default_data_collator,
)

import otel_ml

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

LENGTH = 6

# The ways in which a Trainer can be heard: `init`'s settings, and whether it is given the callback.
WAYS = {
    "automatic": ({}, False),
    "both": ({}, True),
    "callback": ({"instrument": False}, True),
    "callback-with-torch": ({"disabled_adapters": "transformers"}, True),
    "without-torch": ({"disabled_adapters": "torch"}, False),
}


def gpt():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2))


def texts(batches, size=4):
    rows = torch.randint(16, (int(batches * size), LENGTH), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


def slowly(seconds):
    def collate(samples):
        time.sleep(seconds)
        return default_data_collator(samples)

    return collate


class Noting:
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.losses, self.gradients, self.eval_losses = {}, {}, []
        self.on_batch = lambda number: None

    def compute_loss(self, model, *args, **kwargs):
        if model.training:
            self.on_batch(self.state.global_step)
        return super().compute_loss(model, *args, **kwargs)

    def training_step(self, model, *args, **kwargs):
        loss, number = super().training_step(model, *args, **kwargs), self.state.global_step
        self.losses[number] = self.losses.get(number, 0) + loss.item()
        self.gradients[number] = next(model.parameters()).grad.clone()
        return loss

    def prediction_step(self, *args, **kwargs):
        output = super().prediction_step(*args, **kwargs)
        self.eval_losses += [] if output[0] is None else [output[0].item()]
        return output


class Trainer(Noting, transformers.Trainer):
    pass


def trainer(data=None, held_out=None, *, model=None, explicit=False, callbacks=(), kind=Trainer, **options):
    given = {name: options.pop(name, None) for name in ("data_collator", "compute_metrics")}
    defaults = {
        "output_dir": "out",
        "report_to": [],
        "use_cpu": True,
        "disable_tqdm": True,
        "save_strategy": "no",
        "num_train_epochs": 1,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "learning_rate": 0.01,
    }
    arguments = options.pop("arguments", TrainingArguments)(**{**defaults, **options})
    callbacks = [*callbacks, *([otel_ml.callback("transformers")] if explicit else [])]
    made = kind(
        model or gpt(), arguments, train_dataset=data, eval_dataset=held_out, callbacks=callbacks, **given
    )
    made.remove_callback(PrinterCallback)
    return made
