import math
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import transformers

import otel_ml
from otel_ml.adapters.transformers import private
from tests.adapters.transformers.tiny import WAYS, texts, trainer
from tests.recorded import ROOT, Recorded, python


def checkpoint(**options):
    """Every byte of the last one, and the callbacks that the Trainer ended up with."""
    training = trainer(
        texts(4), save_strategy="epoch", gradient_accumulation_steps=2, logging_steps=1, **options
    )
    training.train()
    parts = {}
    for path in Path("out/checkpoint-2").iterdir():
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if "serialization_id" not in name]
                parts |= {name: archive.read(name) for name in names}
        else:
            parts[path.name] = path.read_bytes()
    shutil.rmtree("out")
    return parts, training.callback_handler.callbacks


@pytest.mark.parametrize(("settings", "explicit"), WAYS.values(), ids=WAYS)
def test_checkpoints_and_callbacks_are_as_they_would_have_been(record, settings, explicit):
    expected, callbacks = checkpoint()
    with record(collections="all", save_interval=1, **settings) as recorded:
        parts, with_ours = checkpoint(explicit=explicit)
    assert "trainer_state.json" in parts
    assert [name for name in parts | expected if parts.get(name) != expected.get(name)] == []
    assert len(with_ours) == len(callbacks) + explicit
    assert "optimizer/GPT2LMHeadModel_transformer.wte.weight/exp_avg" in recorded.run.tensor_names()


def test_the_callback_pickles_outlives_its_run_and_counts_once_if_given_twice(record):
    with record(instrument=False) as recorded:
        callback = otel_ml.callback("huggingface")
        (training := trainer(texts(2), callbacks=[callback, pickle.loads(pickle.dumps(callback))])).train()
    trainer(texts(2), callbacks=[callback]).train()
    assert recorded.values("loss") == list(training.losses.values())


def test_a_trainer_from_before_the_run_is_recorded(record):
    training = trainer(texts(2))
    with record() as recorded:
        training.train()
    assert recorded.values("loss") == list(training.losses.values())


def test_logs_that_are_not_numbers_are_left_out(record, warnings_said):
    class Logging(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            training.log({"text": "hello", "list": [1.0], "none": None, 3: 1.0, "odd": 7})

    with record() as recorded:
        (training := trainer(texts(2), callbacks=[Logging])).train()
    assert recorded.values("odd") == [7, 7]
    assert not warnings_said()


def test_a_hook_point_that_has_moved_costs_one_feature(record, monkeypatch, warnings_said):
    class Moved(transformers.Trainer):
        get_batch_samples = transformers.Trainer.get_batch_samples

    monkeypatch.delattr(transformers.Trainer, "get_batch_samples")
    with record() as recorded:
        assert not warnings_said()
        for _ in range(2):
            trainer(texts(3), kind=Moved, gradient_accumulation_steps=2).train()
    (said,) = warnings_said()
    assert f"transformers {transformers.__version__} has no get_batch_samples" in said
    assert recorded.values("batch_size") == [8, 4] * 2
    assert recorded.phases()["data"][0] > 0


def test_a_loop_whose_variables_have_moved(record, monkeypatch, warnings_said):
    monkeypatch.setattr(private, "training_variables", dict)
    with record(instrument=False) as recorded:
        trainer(texts(3), explicit=True, logging_steps=1).train()
    (said,) = warnings_said()
    assert f"transformers {transformers.__version__} has no tr_loss_step" in said
    assert recorded.numbers("logged_loss") == [0, 1, 2]
    assert not recorded.run.summary_names(collection="gradients")  # They would be the clipped ones.


def test_the_example(tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        if "CI" in os.environ:
            raise
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    code = (ROOT / "examples" / "finetune_distilgpt2.py").read_text()
    assert "otel" not in code.lower()
    result = python(code, tmp_path, "--steps", "2", OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR=tmp_path / "run")
    recorded = Recorded(tmp_path / "run")
    assert recorded.counts == {"train": 2, "eval": 4}
    assert set(recorded.phases()) == {"data", "forward", "backward", "optimizer", "checkpoint", "other"}
    assert recorded.values("tokens") == [2 * 2 * 64] * 2
    assert recorded.summary("gradient/GPT2LMHeadModel_transformer.wte.weight").count == 50257 * 768
    before, after = map(math.exp, recorded.values("eval_loss", "eval"))
    assert result.stdout.splitlines()[-1] == f"perplexity {before:.1f} -> {after:.1f}"
    assert after < before
