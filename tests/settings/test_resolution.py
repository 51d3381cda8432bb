import argparse
import dataclasses
import enum
import json
import os
from pathlib import Path

import numpy as np
import pytest

from otel_ml.collections import Collection, SaveConfig, SaveConfigMode, modes
from otel_ml.settings import SettingError, Settings, enabled, resolve


def test_nothing_given_and_blank_variables_give_the_defaults():
    settings = resolve({"out_dir": None}, {"OTEL_ML_SAVE_INTERVAL": " ", "OTEL_ML_CONFIG": ""})
    assert settings == Settings()
    assert (settings.sources, settings.upload_timeout) == ({}, 30)


def test_argument_then_variable_then_file_key_by_key(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text('run_id = "file"\ntrace_interval = 3\nquiet = true\nupload_timeout = 3')
    environ = {"OTEL_ML_RUN_ID": "variable", "OTEL_ML_TRACE_INTERVAL": "2", "OTEL_ML_CONFIG": str(file)}
    settings = resolve({"run_id": "argument", "quiet": False}, environ)
    assert settings == Settings(run_id="argument", trace_interval=2, quiet=False, upload_timeout=3)
    assert settings.sources == {
        "run_id": "run_id",
        "trace_interval": "OTEL_ML_TRACE_INTERVAL",
        "quiet": "quiet",
        "upload_timeout": f"upload_timeout in {file}",
    }


def test_every_variable():
    environ = {
        "OTEL_ML_OUT_DIR": "S3://bucket/a/",
        "OTEL_ML_RUN_ID": " 2026-01-01T10:00 ",
        "OTEL_ML_COLLECTIONS": "Weights, MyOwn,,weights",
        "OTEL_ML_INCLUDE_REGEX": r"fc\d{1,2}, [,(]x,(a,b),c\,d",
        "OTEL_ML_SAVE_INTERVAL": "10",
        "OTEL_ML_TRACE_INTERVAL": "1e3",
        "OTEL_ML_DISABLED_ADAPTERS": "PyTorch, keras",
        "OTEL_ML_QUIET": "Yes",
        "OTEL_ML_UPLOAD_TIMEOUT": "0.5",
    }
    assert resolve({}, environ) == Settings(
        out_dir="s3://bucket/a",
        run_id="2026-01-01T10:00",
        collections=(Collection("weights"), Collection("MyOwn")),
        include_regex=(r"fc\d{1,2}", "[,(]x", "(a,b)", r"c\,d"),
        save_config=SaveConfig(save_interval=10),
        trace_interval=1000,
        disabled_adapters=frozenset({"pytorch", "keras"}),
        quiet=True,
        upload_timeout=0.5,
    )


def test_folders_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert resolve({"out_dir": Path("a/b")}).out_dir == os.path.join(os.getcwd(), "a/b")
    assert resolve({"out_dir": "~/a"}).out_dir == str(tmp_path / "home/a")
    assert resolve({"out_dir": Path("s3://bucket/a")}).out_dir == "s3://bucket/a"


def test_the_users_objects_are_copied():
    collection = Collection("relu", "relu", save_config=SaveConfig(save_interval=2))
    schedule = SaveConfig({modes.EVAL: SaveConfigMode(3)})
    settings = resolve({"collections": [collection, "relu"], "save_interval": schedule})
    assert (settings.collections, settings.save_config) == ((collection,), schedule)
    settings.collections[0].add_tensor_name("x")
    settings.collections[0].save_config.for_mode("train").save_interval = 9
    settings.save_config.for_mode("eval").save_interval = 9
    assert collection == Collection("relu", "relu", save_config=SaveConfig(save_interval=2))
    assert schedule.for_mode("eval").save_interval == 3


@pytest.mark.parametrize(
    ("key", "value", "allowed"),
    [
        ("out_dir", "gs://bucket/a", "a folder or s3://"),
        ("out_dir", "s3://", "a folder or s3://"),
        ("out_dir", __file__, "is a file"),
        ("out_dir", f"{__file__}/below", "is a file"),
        ("out_dir", 3, "a path"),
        ("run_id", "../up", "one folder name"),
        ("run_id", "..", "one folder name"),
        ("run_id", "a\nb", "one folder name"),
        ("save_interval", "0", "1 or more"),
        ("save_interval", 2.5, "whole number"),
        ("save_interval", True, "whole number"),
        ("save_interval", {"train": 3}, "SaveConfig"),
        ("trace_interval", "nan", "whole number"),
        ("upload_timeout", "inf", "seconds"),
        ("upload_timeout", -1, "seconds"),
        ("quiet", "maybe", "true, 1, yes or on"),
        ("include_regex", "*weight", "regular expression"),
        ("collections", 3, "names or Collection objects"),
        ("hyperparameters", [1], "a mapping"),
        ("config", "missing.toml", "No such file"),
    ],
)
def test_a_bad_setting_is_named_with_its_value_and_what_is_allowed(key, value, allowed):
    attempts = {key: ({key: value}, {})}
    if isinstance(value, str):
        attempts[f"OTEL_ML_{key.upper()}"] = ({}, {f"OTEL_ML_{key.upper()}": value})
    for spelled, (arguments, environ) in attempts.items():
        with pytest.raises(SettingError) as caught:
            resolve(arguments, environ)
        assert str(caught.value).startswith(f"{spelled} must be ")
        assert repr(value) in str(caught.value)
        assert allowed in str(caught.value)


def test_an_unknown_argument_gets_a_suggestion():
    with pytest.raises(SettingError, match="did you mean out_dir"):
        resolve({"outdir": "a"})


def test_enabled():
    assert all(enabled({"OTEL_ML_ENABLED": word}) for word in ("true", " TRUE ", "1", "Yes", "on"))
    assert not any(enabled({"OTEL_ML_ENABLED": word}) for word in ("False", "0", "no", "OFF", "", " "))
    assert not enabled({})
    with pytest.raises(SettingError, match=r"OTEL_ML_ENABLED .* not 'ture'"):
        enabled({"OTEL_ML_ENABLED": "ture"})


@dataclasses.dataclass
class Config:
    lr: float = 0.1
    layers: tuple = (1, 2)


@pytest.mark.parametrize("value", [Config(), argparse.Namespace(**vars(Config())), vars(Config())])
def test_hyperparameters_come_in_three_forms(value):
    assert resolve({"hyperparameters": value}).hyperparameters == {"lr": 0.1, "layers": [1, 2]}


def test_hyperparameters_become_strict_json():
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    given = {
        1: Path("data"),
        "numbers": [float("nan"), -np.inf, np.float32(0.5), np.int64(2), np.array([True])],
        "nested": Config(),
        "kind": enum.Enum("Kind", "ADAM").ADAM,
        "set": {"b", "a"},
        "big": np.zeros((100, 100)),
        "odd": Unprintable(),
    }
    given["cycle"] = given
    assert json.loads(json.dumps(resolve({"hyperparameters": given}).hyperparameters, allow_nan=False)) == {
        "1": "data",
        "numbers": ["NaN", "-Infinity", 0.5, 2, [True]],
        "nested": {"lr": 0.1, "layers": [1, 2]},
        "kind": "ADAM",
        "set": ["a", "b"],
        "big": "<ndarray of 10000 items>",
        "odd": "<Unprintable>",
        "cycle": "...",
    }
