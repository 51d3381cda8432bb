"""A built model's calls, and how its config controls their histogram."""

import gc
import os
import pickle
import weakref

import pytest
from deeppavlov import Chainer, Element, Model, build_model
from deeppavlov.core.commands import infer, train
from deeppavlov.core.trainers import fit_trainer

import otel_ml
from tests.adapters.stages.counting import attributes, counts, histogram, parents, seconds
from tests.legacy.deeppavlov_.configs import Pause, chain, pause, saved, step
from tests.recorded import Recorded, python

OURS = "ml.component.duration"


def test_each_component_is_timed_under_its_class_and_namesakes_stay_apart(record):
    config = chain(
        step("str_lower"), pause(id="slow", seconds=0.3), pause(), {"ref": "slow", "in": "x", "out": "x"}
    )
    with record() as recorded:
        assert build_model(saved("faq", {**config, "metadata": {"profiling": {}}}))(["Hi", "HO"]) == [
            "hi",
            "ho",
        ]
    stages = ["str_lower", "Pause[slow]", "Pause[2]", "Pause[3]"]
    assert counts() == dict.fromkeys(["faq", *stages], 1)
    assert seconds("Pause[2]") < 0.3 <= seconds("Pause[slow]")
    assert parents(recorded) == {("faq", None): 1, **{(name, "faq"): 1 for name in stages}}
    assert {(span["ml.pipeline.name"], span["ml.batch.size"]) for span in recorded.spans} == {("faq", 2)}


def test_each_model_has_the_histogram_that_its_config_asks_for(record):
    asked = {
        "both": {"profiling": {"name": "{NAME}", "buckets": [0.5, 2]}, "variables": {"NAME": "both_seconds"}},
        "named": {"profiling": {"name": "named_seconds"}},
        "bucketed": {"profiling": {"buckets": [1, 3]}},
        "empty": {"profiling": {}},
        "true": {"profiling": True},
        "false": {"profiling": False},
        "silent": {},
    }
    with record() as recorded:
        models = [build_model(saved(name, chain(**metadata))) for name, metadata in asked.items()]
        for model in models:
            model(["a"])

    def bounds(metric):
        points = [each for each in recorded.points(metric) if each["ml.component.name"] == "Pause"]
        return {each["ml.pipeline.name"]: each["explicitBounds"] for each in points}

    defaults = bounds(OURS)["empty"]
    assert len(defaults) > 10
    assert bounds("both_seconds") == {"both": [0.5, 2]}
    assert bounds("named_seconds") == {"named": defaults}
    assert bounds(OURS) == {"bucketed": [1, 3], **dict.fromkeys(["both", "named", "empty", "true"], defaults)}
    assert parents(recorded)["Pause", "silent"] == 1


@pytest.mark.parametrize(
    ("profiling", "key", "metric"),
    [
        ({"name": "faq", "buckets": [2, 1]}, "metadata.profiling.buckets", "faq"),
        ({"name": "faq", "buckets": ["fast"]}, "metadata.profiling.buckets", "faq"),
        ({"buckets": 3}, "metadata.profiling.buckets", OURS),
        ({"name": "no good"}, "metadata.profiling.name", OURS),
        ({"name": ["faq"], "buckets": []}, "metadata.profiling.name", OURS),
        ({"bukets": [1]}, "bukets", OURS),
        ("yes", "metadata.profiling must", OURS),
    ],
)
def test_bad_profiling_warns_once_and_the_model_serves(record, warnings_said, profiling, key, metric):
    with record() as recorded:
        for _ in range(2):
            assert build_model(chain(profiling=profiling))(["a"]) == ["a"]
    (warning,) = warnings_said()
    assert key in warning
    assert int(histogram(recorded, metric)["Pause"]["count"]) == 2


def test_a_nested_config_follows_the_outer_one_unless_it_has_profiling_of_its_own(record):
    def nested(name, **metadata):
        return {"config_path": saved(name, chain(**metadata)), "id": name, "in": ["x"], "out": ["x"]}

    pipe = [pause(), nested("plain"), nested("own", profiling={"name": "inner"})]
    with record() as recorded:
        build_model(saved("whole", chain(*pipe, profiling={"name": "outer"})))(["a"])
    assert set(histogram(recorded, "outer")) == {
        "whole",
        "Pause",
        "Chainer[plain]",
        "Pause[plain]",
        "Chainer[own]",
    }
    assert set(histogram(recorded, "inner")) == {"Pause[own]"}
    assert parents(recorded)["Pause[own]", "Chainer[own]"] == 1
    assert set(counts().values()) == {1}


def test_named_inputs_unused_components_and_batches(record):
    pipe = [{**pause(), "in": {"batch": "x"}}, {**step("str_lower"), "out": ["unused"]}]
    with record():
        assert build_model(chain(*pipe, profiling={})).batched_call(list("ABCDE"), batch_size=2) == list(
            "ABCDE"
        )
    assert counts() == {"Chainer": 3, "Pause": 3}


def test_a_model_with_no_config_is_profiled(record):
    with record():
        Model("x", "x", pipe=[Element(Pause()), Element(lambda batch: batch), *[Element(sorted)] * 2])(["a"])
    assert counts() == dict.fromkeys(["Model", "Pause", "<lambda>", "sorted[2]", "sorted[3]"], 1)


def test_a_model_from_before_init_says_so_and_can_be_watched(record, warnings_said):
    model = build_model(chain(pause(id="a"), pause(id="b"), profiling={}))
    with record():
        model(["a"]), model(["a"])
        assert counts() == {}
        otel_ml.watch(model, "faq")
        model(["a"])
    assert counts() == {"faq": 1, "Pause[a]": 1, "Pause[b]": 1}
    assert ["otel_ml.watch(model)" in warning for warning in warnings_said()] == [True]


def test_a_failure_is_the_components_and_the_models(record):
    with record():
        model = build_model(chain(pause(), step("str_lower"), profiling={}))
        with pytest.raises(KeyError, match="theirs"):
            model([None])
        model(["a"])
    assert counts(of="errors") == {"Chainer": 1, "Pause": 1}
    assert counts()["str_lower"] == 1


def test_the_config_still_holds_after_a_fork(record):
    with record() as recorded:
        model = build_model(chain(profiling={"name": "faq"}))
        if (child := os.fork()) == 0:
            try:
                model(["a"])
                otel_ml.shutdown()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    assert int(histogram(recorded, "faq")["Pause"]["count"]) == 1


def test_the_model_is_unchanged_and_not_kept_alive(record):
    without = pickle.dumps(build_model(chain(profiling={})))
    with record():
        model = build_model(chain(profiling={}))
        model(["a"])
        assert pickle.dumps(model) == without
        assert not hasattr(model, "train_on_batch")
        assert not hasattr(Chainer, "train_on_batch")
        reference = weakref.ref(model)
        del model
        gc.collect()
        assert reference() is None


@pytest.mark.parametrize("disabled", [None, "deeppavlov"])
def test_shutdown_undoes_every_patch_and_it_can_be_switched_off(record, disabled):
    owners = (Chainer, Pause, infer, train, fit_trainer, fit_trainer.FitTrainer)
    before = attributes(*owners)
    with record(disabled_adapters=disabled):
        build_model(chain(profiling={}))(["a"])
        assert (attributes(*owners) != before) == bool(counts()) == (disabled is None)
    assert attributes(*owners) == before


def test_the_variable_profiles_every_config_behind_deeppavlovs_rest_server(tmp_path):
    script = """
        import json, threading, time, urllib.request
        import uvicorn
        from deeppavlov.utils.server import start_model_server

        def serve(app, **options):  # On loopback, where DeepPavlov would listen everywhere.
            server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0))
            (thread := threading.Thread(target=server.run)).start()
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            url = "http://127.0.0.1:%d/model" % server.servers[0].sockets[0].getsockname()[1]
            body = json.dumps({"x": ["A"]}).encode()
            try:
                for _ in range(3):
                    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
                    assert json.load(urllib.request.urlopen(request)) == ["a"]
            finally:
                server.should_exit = True
                thread.join()

        uvicorn.run = serve
        start_model_server("faq.json")
    """
    saved("faq", chain(step("str_lower")))
    python(script, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR=tmp_path / "run")
    points = histogram(Recorded(tmp_path / "run"))
    assert {name: int(point["count"]) for name, point in points.items()} == {"faq": 3, "str_lower": 3}
