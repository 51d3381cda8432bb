import contextlib
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_ml.collections import Collection, ReductionConfig, SaveConfig, SaveConfigMode
from otel_ml.settings import SettingError, Settings, resolve

TOML = """\
# True stays as it is in here
out_dir = "/runs/True é"
save_interval = 4
reductions = ["min", "abs_max"]
save_all = false

[eval]
save_interval = 1

[collections.weights]

[collections.gradients]
train.save_interval = 2
reductions = "abs_mean,l2_norm"
save_histogram = false

[collections.Relu]
include_regex = ["relu_input", "relu_output"]
save_steps = [1, 3]
save_raw_tensor = true
"""

JSON = """\
{"S3OutputPath": "s3://ignored/here", "LocalPath": "/runs/True é",
 "HookParameters": {"save_interval": 4, "eval.save_interval": 1, "reductions": "min,abs_max",
                    "save_all": false, "include_workers": "one", "export_tensorboard": true},
 "CollectionConfigurations": [
   {"CollectionName": "weights", "CollectionParameters": null},
   {"CollectionName": "gradients", "CollectionParameters":
     {"train.save_interval": 2, "reductions": "abs_mean,l2_norm", "save_histogram": false}},
   {"CollectionName": "Relu", "CollectionParameters": {"save_raw_tensor": true}},
   {"CollectionName": "Relu", "CollectionParameters":
     {"include_regex": "relu_input,relu_output", "save_steps": "1,3"}}]}
"""


def schedule(train, evaluate, other, **more):
    intervals = {"train": train, "eval": evaluate, "predict": other, "global": other}
    return SaveConfig({mode: SaveConfigMode(interval, **more) for mode, interval in intervals.items()})


EXPECTED = Settings(
    out_dir="/runs/True é",
    save_config=schedule(4, 1, 4),
    reduction_config=ReductionConfig(["min"], ["max"]),
    collections=(
        Collection("weights"),
        Collection(
            "gradients",
            reduction_config=ReductionConfig(abs_reductions=["mean"], norms=["l2"]),
            save_config=schedule(2, 1, 4),
            save_histogram=False,
        ),
        Collection(
            "Relu",
            include_regex=["relu_input", "relu_output"],
            reduction_config=ReductionConfig(["min"], ["max"], save_raw_tensor=True),
            save_config=schedule(4, 1, 4, save_steps=[1, 3]),
        ),
    ),
)

WORDS = r"\b(save_\w+|collections|eval|train|weights|min|abs_\w+|l2_norm|true|false|null|Collection\w+)\b"
VARIANTS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "upper case": lambda text: re.sub(WORDS, lambda word: word[0].upper(), text).encode(),
    "title case": lambda text: re.sub(WORDS, lambda word: word[0].title(), text).encode(),
    "spaces": lambda text: re.sub(r'"([^"]*)"', r'" \1 "', text).replace(",", " , ").encode(),
    "no-break spaces": lambda text: re.sub(r"([=:]) ", "\\1\xa0", text).encode(),
    "quoted": lambda text: re.sub(r"(?<=[=:] )(\d+|true|false)", r'"\1"', text).encode(),
    "decimals": lambda text: re.sub(r"(?<=[=:] )(\d+)", r"\1.0", text).encode(),
}


@pytest.fixture
def load(tmp_path):
    def load(content, **arguments):
        path = tmp_path / "config"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return resolve(arguments, {"SMDEBUG_CONFIG_FILE_PATH": str(path)})

    return load


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("text", [TOML, JSON], ids=["toml", "json"])
def test_both_formats_mean_the_same_however_they_were_saved(load, text, variant):
    assert load(VARIANTS[variant](text)) == EXPECTED


def test_our_variable_beats_smdebugs(tmp_path):
    (tmp_path / "ours").write_text('{"run_id": "ours"}')
    environ = {"OTEL_ML_CONFIG": str(tmp_path / "ours"), "SMDEBUG_CONFIG_FILE_PATH": "missing"}
    assert resolve({}, environ).run_id == "ours"


def test_a_given_interval_beats_the_files_but_not_a_collections_own(load):
    settings = load(TOML.replace("save_all = false", "start_step = 5"), save_interval=7)
    assert settings.save_config == schedule(7, 7, 7, start_step=5)
    assert settings.collections[1].save_config == schedule(2, 7, 7, start_step=5)


def test_given_names_choose_among_the_files_collections(load):
    assert load(TOML, collections="Relu,biases").collections == (
        EXPECTED.collections[2],
        Collection("biases"),
    )


def test_a_collections_plain_key_beats_the_runs_key_for_one_mode(load):
    settings = load("eval.save_interval = 1\n[collections.a]\nsave_interval = 5")
    assert settings.save_config == SaveConfig({"eval": SaveConfigMode(1)})
    assert settings.collections[0].save_config == SaveConfig(save_interval=5)


def test_save_all_adds_the_collection_all(load):
    assert load('{"HookParameters": {"save_all": "True"}}').collections == (Collection("all", ".*"),)
    assert load('collections = ["weights"]').collections == (Collection("weights"),)


@pytest.mark.parametrize(
    "text",
    ["", "{}", '{"HookParameters": null, "CollectionConfigurations": null}', "save_shape = false"],
)
def test_a_file_may_say_nothing(load, text):
    assert load(text) == Settings()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("save_intervall = 1", r"save_intervall in .*config is not a setting; did you mean save_interval\?"),
        ("[collections.a.eval]\nend = 1", r"collections.a.eval.end in .* did you mean eval.end_step"),
        ('{"HookParams": {}}', "did you mean HookParameters"),
        ("zzz = 1", "the keys there are .*out_dir"),
        (
            '{"HookParameters": {"Eval.Save_Interval": "x"}}',
            r"HookParameters.Eval.Save_Interval in .* not 'x'",
        ),
        ('{"HookParameters": []}', "HookParameters in .* must be a table"),
        ('{"CollectionConfigurations": [{}]}', r"CollectionConfigurations\[0\] in .* has no CollectionName"),
        ('reductions = "min,median"', "reductions in .* can only hold min, .* not 'median'"),
        ('[collections.a]\ninclude_regex = "("', "collections.a.include_regex in .* regular expression"),
        ("quiet = true\nQuiet = false", "Quiet in .* is also set as quiet"),
        ('{\n"LocalPath": "a",,}', "SMDEBUG_CONFIG_FILE_PATH.* is not valid JSON: .*line 2"),
        ("a b", "is not valid TOML: .*line 1"),
        ("[{}]", "one JSON object"),
        pytest.param('{"a":' * 50_000, "nested too deeply", id="deep"),
        pytest.param("#" * 2_000_000, "over 1 MB", id="huge"),
        ("#\n# é".encode("cp1252"), "line 2 is not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(load, content, message):
    with pytest.raises(SettingError, match=message):
        load(content)


KEYS = st.sampled_from(
    sorted({*re.findall(r'"([\w.]+)":', JSON), *re.findall(r"\w+", TOML), "hyperparameters"})
)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=5,
)


@given(st.dictionaries(KEYS, DOCUMENTS, max_size=2).map(json.dumps).map(str.encode) | st.binary())
def test_no_content_raises_anything_but_a_setting_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzzed"
    path.write_bytes(content)
    with contextlib.suppress(SettingError):
        resolve({"config": path}, {})
