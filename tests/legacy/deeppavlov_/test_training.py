"""Training and evaluation are kept apart from serving."""

import os
import subprocess
import sys

from deeppavlov import build_model, evaluate_model, train_model

from tests.adapters.stages.counting import attributes, counts, histogram, parents
from tests.legacy.deeppavlov_.configs import Learner, classifier, network, saved, step, trainable
from tests.recorded import ROOT, Recorded, python

NAMES = ("faq", "str_lower", "SklearnComponent[words]", "SklearnComponent[2]")


def test_fitting_evaluation_and_inference_are_apart_under_the_same_names(record):
    with record() as recorded:
        model = train_model(saved("faq", classifier(profiling={"name": "faq_seconds", "buckets": [1, 2]})))
        assert counts() == {}
        assert model(["good", "bad"]) == ["yes", "no"]
    # The first component prepares the data of both that are fitted. The second is fitted, and then does too.
    assert counts("train") == dict(zip(NAMES, (1, 2, 2, 1), strict=True))
    assert counts("eval") == dict.fromkeys(NAMES, 2)
    assert counts() == dict.fromkeys(NAMES, 1)
    for mode in ("train", "eval", "predict"):
        points = histogram(recorded, "faq_seconds", mode)
        assert {name: int(point["count"]) for name, point in points.items()} == counts(mode)
    assert {parent for _, parent in parents(recorded)} == {None, "faq"}


def test_training_in_batches(record):
    before = attributes(Learner)
    with record() as recorded:
        model = train_model(saved("net", network(profiling={})))
        assert model.train_on_batch(["a"], ["yes"]) == 0.5
        model.compute(["a"], ["yes"])
    assert counts("train") == {"net": 1 + 7, "Pause": 7, "Learner": 7}  # Building it is a call too.
    assert counts("eval") == dict.fromkeys(["net", "Pause", "Learner"], 4 + 2 + 1)
    assert counts() == {}
    assert {parent for _, parent in parents(recorded)} == {None, "net"}
    assert model.train_on_batch(["a"], ["yes"]) == 0.5
    assert attributes(Learner) == before


def test_the_statistics_are_printed_after_evaluation_only_with_profiling(record, capsys):
    with record():
        train_model(classifier())
        without = evaluate_model(classifier())
        assert "p95" not in capsys.readouterr().err
        build_model(saved("other", classifier(profiling={})))(["a"])
        assert evaluate_model(saved("faq", classifier(profiling={}))) == without
        printed = capsys.readouterr().err
    assert all(word in printed for word in (*NAMES, "p95"))
    assert "other" not in printed


def test_the_launcher_profiles_deeppavlovs_own_command(tmp_path):
    launcher = [sys.executable, "-m", "otel_ml", "run", "--out", tmp_path / "run"]
    command = [*launcher, "-m", "deeppavlov", "train", saved("faq", classifier())]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=True)
    assert set(histogram(Recorded(tmp_path / "run"), mode="eval")) == set(NAMES)
    assert result.stderr.index("SklearnComponent[words]") < result.stderr.rindex("otel-ml: ")


def test_the_example(tmp_path):
    result = python(
        (ROOT / "examples" / "deeppavlov_intents.py").read_text(), tmp_path, OTEL_ML_OUT_DIR="run"
    )
    assert "weather" in result.stdout
    point = histogram(Recorded(tmp_path / "run"), "intents.duration")["SklearnComponent[classifier]"]
    assert (int(point["count"]), point["explicitBounds"]) == (100, [0.0005, 0.001, 0.005, 0.025])


def test_a_vocabulary_that_is_used_again_has_one_name_from_the_start(record):
    paths = dict.fromkeys(("save_path", "load_path"), os.path.abspath("words.dict"))
    pipe = [step("simple_vocab", id="words", fit_on=["x"], **paths), {"ref": "words", "in": "x", "out": "x"}]
    with record():
        train_model(trainable(pipe, {"class_name": "fit_trainer"}, profiling={}))
    assert set(counts("train")) == {"Chainer", "SimpleVocabulary[words]"}
    assert set(counts("eval")) == {"Chainer", "SimpleVocabulary[words]", "SimpleVocabulary[1]"}
