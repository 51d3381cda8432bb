import pickle
import zipfile
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch._dynamo.testing import CompileCounter

import otel_ml
from otel_ml.adapters.lightning import private
from tests.adapters.lightning.modules import WAYS, Gan, Lit, loader, trainer
from tests.recorded import ROOT, Recorded, python


def fit(*callbacks, **options):
    fitting = trainer(ModelCheckpoint(), *callbacks, accumulate_grad_batches=2, max_epochs=2, **options)
    fitting.fit(Lit(), loader(3), loader(2))
    return fitting


def checkpoint_of(fitting):
    with zipfile.ZipFile(fitting.checkpoint_callback.best_model_path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist() if "serialization_id" not in name}
    Path(fitting.checkpoint_callback.best_model_path).unlink()
    return parts


@pytest.mark.parametrize(("settings", "explicit"), WAYS.values(), ids=WAYS)
def test_checkpoints_and_callbacks_are_as_they_would_have_been(record, settings, explicit):
    expected = checkpoint_of(fit())
    with record(collections="all", save_interval=1, **settings) as recorded:
        fitting = fit(explicit=explicit)
    assert checkpoint_of(fitting) == expected
    assert len(fitting.callbacks) == 1 + explicit
    assert "optimizer/Lit_net.0.weight/momentum_buffer" in recorded.run.tensor_names()


def test_the_callback_pickles_outlives_its_run_and_counts_once_if_given_twice(record):
    with record(instrument=False) as recorded:
        callback = otel_ml.callback("lightning")
        fit(callback, pickle.loads(pickle.dumps(callback)))
    fit(callback)
    with record(instrument=False) as again:
        fit(callback)
    assert recorded.values("batch_size") == again.values("batch_size") == [8, 4] * 2


def test_a_run_may_begin_and_end_amid_a_fit(tmp_path):
    def switch(trainer, module, outputs, batch, index):
        if index == 1:
            otel_ml.init(tmp_path / "run", quiet=True)
        elif index == 4:
            otel_ml.shutdown()

    trainer(pl.callbacks.LambdaCallback(on_train_batch_end=switch)).fit(Lit(), loader(7))
    assert Recorded(tmp_path / "run").numbers("loss") == [2, 3, 4]


@pytest.mark.parametrize("kind", [Lit, Gan])
def test_a_compiled_module_gains_no_graph(record, kind):
    class Plain(kind):
        def training_step(self, batch):
            loss = (self.net if kind is Lit else self.judge)(batch[0]).sum()
            self.log("sum", loss)
            if kind is Gan:
                self.manual_backward(loss)
                self.optimizers()[1].step()
            return loss * 2

    def graphs():
        torch.compiler.reset()
        counter = CompileCounter()
        trainer(limit_val_batches=0).fit(torch.compile(Plain(), backend=counter), loader(3))
        return counter.frame_count

    expected = graphs()
    with record() as recorded:
        assert graphs() == expected > 0
    assert recorded.numbers("sum") == recorded.numbers("loss") == [0, 1, 2]


def test_a_hook_point_that_has_moved_costs_one_feature(record, monkeypatch, warnings_said):
    monkeypatch.setattr(private, "results_class", lambda package: None)
    with record() as recorded:
        assert not warnings_said()
        fit(), fit()
    (said,) = warnings_said()
    assert f"lightning {pl.__version__} has no update_metrics" in said
    assert recorded.counts == {"train": 8, "eval": 8}


def test_logs_that_are_kept_elsewhere_are_left_out(record, monkeypatch, warnings_said):
    monkeypatch.setattr(private.Logged, "of_epoch", lambda self: self._connector._moved)
    with record() as recorded:
        fit()
    (said,) = warnings_said()
    assert f"lightning {pl.__version__} has no _moved" in said
    assert recorded.counts == {"train": 4, "eval": 4}


def test_each_rank_records_itself(tmp_path):
    script = """
        from tests.adapters.lightning.modules import Lit, loader, trainer

        trainer(strategy="ddp_fork", devices=2, accumulate_grad_batches=2).fit(Lit(), loader(12), loader(4))
    """
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    python(script, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR=tmp_path / "run", **loopback)
    run = Recorded(tmp_path / "run").run
    assert run.workers() == ["worker_0", "worker_1"]
    for worker in run.workers():
        assert run.scalars("batch_size", worker=worker)[1].tolist() == [8, 8, 8]
        assert run.scalars("loss", "eval", worker=worker)[0].tolist() == [0, 1]
    assert run.summary_names(regex="^gradient/Lit_net.0.weight$")


def test_the_example(tmp_path):
    code = (ROOT / "examples" / "lightning_digits.py").read_text()
    assert "otel" not in code.lower()
    result = python(code, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR=tmp_path / "run")
    recorded, words = Recorded(tmp_path / "run"), result.stdout.split()
    assert recorded.counts == {"train": int(words[0]), "eval": 8 * 3}
    assert set(recorded.phases()) == {"data", "forward", "backward", "optimizer", "checkpoint", "other"}
    assert sum(recorded.values("batch_size")) == 8 * 1438
    accuracy = recorded.values("val_accuracy", "eval")[-1]
    assert accuracy > 0.9
    assert words[-1] == f"{accuracy:.1%}"
