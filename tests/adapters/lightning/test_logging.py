"""What `self.log` is given becomes scalars, as Lightning's loggers would get it."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from torchmetrics.classification import MulticlassAccuracy

from tests.adapters.lightning.modules import WAYS, Lit, loader, trainer
from tests.smdebug_oracle import run_in_smdebug


class Notebook(Logger):
    name = version = "notebook"

    def __init__(self):
        self.values = {}

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.values.setdefault(name, []).append(value)

    def log_hyperparams(self, params):
        pass


class Chatty(Lit):
    def __init__(self):
        super().__init__()
        self.accuracy, self.val_accuracy = MulticlassAccuracy(2), MulticlassAccuracy(2)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch)
        self.accuracy(self.net(batch[0]), batch[1])
        self.log_dict({"both": loss, "accuracy": self.accuracy}, on_epoch=True)
        self.log("loss", loss * 7)
        if batch_idx == 2:
            self.log("rare", 1.5, logger=False)
        return loss

    def on_train_epoch_end(self):
        self.log("at_the_end", float(self.current_epoch))

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.val_accuracy.update(self.net(batch[0]), batch[1])
        self.log("val_loss", self.loss(batch))
        self.log("index", float(batch_idx), on_step=True, on_epoch=False, add_dataloader_idx=False)

    def on_validation_epoch_end(self):
        self.log("val_accuracy", self.val_accuracy)


@pytest.mark.parametrize(("settings", "explicit"), WAYS.values(), ids=WAYS)
def test_scalars_are_what_a_logger_gets(record, settings, explicit):
    notebook = Notebook()
    with record(save_interval=1, **settings) as recorded:
        options = {"logger": notebook, "log_every_n_steps": 1, "accumulate_grad_batches": 2, "max_epochs": 2}
        trainer(ModelCheckpoint(), explicit=explicit, **options).fit(model := Chatty(), loader(6), loader(2))
    for name in ("both_step", "both_epoch", "accuracy_step", "accuracy_epoch", "at_the_end"):
        assert recorded.values(name) == notebook.values[name]
    for name in ("val_loss", "val_accuracy", "index"):
        assert recorded.values(name, "eval") == notebook.values[name]
    assert recorded.numbers("both_epoch") == [2, 5]
    assert recorded.numbers("val_loss", "eval") == [1, 3]
    assert recorded.numbers("rare") == [1, 4]
    assert recorded.values("logged_loss") == notebook.values["loss"]
    assert recorded.values("loss") == list(model.losses.values())
    assert recorded.run.tensor("scalar/at_the_end").steps(mode="train") == [2, 5]


def test_smdebug_reads_an_epochs_values_though_they_are_filed_after_its_validation(record):
    with record(save_interval=1) as recorded:
        trainer(max_epochs=2).fit(model := Chatty(), loader(2), loader(2))
    code = """
        from smdebug import modes
        from smdebug.trials import create_trial

        trial = create_trial(".")
        for name in ("scalar/at_the_end", "loss_output_0"):
            tensor = trial.tensor(name)
            print({step: tensor.value(step, modes.TRAIN).item() for step in tensor.steps(modes.TRAIN)})
    """
    printed = run_in_smdebug(code, cwd=recorded.folder).splitlines()
    assert printed == [str({1: 0.0, 3: 1.0}), str(model.losses)]


def test_each_validation_loader_has_its_own_names(record):
    with record() as recorded:
        results = trainer().validate(Lit(), [loader(1), loader(3)], verbose=False)
    for name, value in (results[0] | results[1]).items():
        assert recorded.values(name, "eval") == [value]
    assert len(results[0] | results[1]) == 2


def test_the_modules_last_hook_of_a_batch_logs_under_that_step(record):
    class Late(Lit):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("late", float(batch_idx))

    with record() as recorded:
        trainer().fit(Late(), loader(3), loader(1))
    assert recorded.numbers("late") == recorded.values("late") == [0, 1, 2]


@pytest.mark.parametrize(
    ("ending", "factor"),
    [
        (lambda self, loss: None, 1),
        (lambda self, loss: torch.tensor(0.99), 1),
        (lambda self, loss: {"loss": loss * 2}, 2),
        (lambda self, loss: self.log("val/loss", loss * 2), 2),
    ],
    ids=["criterion", "some-other-number", "returned", "logged"],
)
def test_an_eval_steps_loss(record, ending, factor):
    class Scoring(Lit):
        def validation_step(self, batch):
            loss = torch.nn.CrossEntropyLoss()(self.net(batch[0]), batch[1])
            self.eval_losses.append(loss.item() * factor)
            return ending(self, loss)

    with record() as recorded:
        trainer().validate(model := Scoring(), loader(2), verbose=False)
    assert recorded.values("loss", "eval") == model.eval_losses
