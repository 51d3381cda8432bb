import copy
import gc
import inspect
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import Pipeline, TextClassificationPipeline, ZeroShotClassificationPipeline
from transformers.pipelines.pt_utils import PipelineIterator

import otel_ml
from otel_ml.store import components
from tests.adapters.hf_pipeline.tiny import TEXTS, Own, Texts, parts, pipeline
from tests.adapters.stages.counting import attributes, counts, parents, seconds
from tests.recorded import ROOT, Recorded, python

STAGES = ("preprocess", "forward", "postprocess")
CLASSIFIER = "TextClassificationPipeline"
INPUTS = {"list": lambda: TEXTS, "generator": lambda: (text for text in TEXTS), "dataset": Texts}


def expected(name, calls, inputs, batches=None):
    return {name: calls, "preprocess": inputs, "forward": batches or inputs, "postprocess": inputs}


def traces(recorded):
    return len({span["traceId"] for span in recorded.spans})


def test_one_call_is_one_trace_with_the_model_inside(record):
    classify = pipeline()
    without = classify("a good film")
    with record() as recorded:
        assert [classify("a good film") for _ in range(3)] == [without] * 3
    assert counts() == expected(CLASSIFIER, 3, 3)
    found = parents(recorded)
    assert [found[stage, CLASSIFIER] for stage in STAGES] == [3, 3, 3]
    assert found["predict step", "forward"] == traces(recorded) == 3


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("kind", INPUTS)
def test_many_inputs_are_one_call(record, kind, batch_size):
    classify = pipeline()
    without = classify(INPUTS[kind](), batch_size=batch_size)
    kind_without, without = type(without), list(without)
    with record() as recorded:
        results = classify(INPUTS[kind](), batch_size=batch_size)
        assert (type(results), list(results)) == (kind_without, without)
        assert counts() == expected(CLASSIFIER, 1, 5, -(-5 // batch_size))
    assert traces(recorded) == 1
    sizes = [
        span.get("ml.batch.size") for span in recorded.spans if span.get("ml.component.name") == "forward"
    ]
    assert sizes == ([1] * 5 if batch_size == 1 else [2, 2, 1])
    assert ("first_item" in otel_ml.stats()[CLASSIFIER]) == (kind != "list")


def test_lazy_calls_that_take_turns_stay_apart_from_each_other_and_from_their_consumer(record):
    classify = pipeline()
    with record() as recorded:
        for _ in zip(classify(INPUTS["generator"]()), Own(**parts())(Texts()), strict=True):
            with otel_ml.component("consumer"):
                pass
    found = parents(recorded)
    assert found["forward", CLASSIFIER] == found["forward", "Own"] == found["consumer", None] == 5


def test_a_lazy_call_ends_when_it_is_dropped_or_the_run_ends(record):
    classify = pipeline()
    with record():
        next(iter(classify(Texts())))
        gc.collect()
        assert counts() == expected(CLASSIFIER, 1, 1)
        held = iter(classify(Texts()))
        next(held)
    assert counts() == expected(CLASSIFIER, 2, 2)
    assert [next(held) for _ in range(4)] == classify(TEXTS[1:])


def test_a_datasets_results_can_be_gone_through_again_and_on_another_thread(record):
    with record(), ThreadPoolExecutor(1) as pool:
        results = pipeline()(Texts())
        assert len(results) == 5
        assert list(results) == pool.submit(list, results).result()
    assert counts() == expected(CLASSIFIER, 2, 10)


@pytest.mark.parametrize("stage", STAGES)
def test_time_goes_to_the_stage_that_took_it(record, stage):
    own = Own(**parts())
    own("good")
    own.slow = stage
    with record():
        list(own(text for text in ["good"]))
    assert max(STAGES, key=seconds) == stage
    assert seconds("Own") >= seconds(stage) >= 0.3


@pytest.mark.parametrize("inputs", [TEXTS[0], TEXTS], ids=["one", "list"])
def test_a_chunked_input_is_preprocessed_once(record, inputs):
    class Slow(ZeroShotClassificationPipeline):
        def preprocess(self, *args, **kwargs):
            for chunk in super().preprocess(*args, **kwargs):
                time.sleep(0.01)
                yield chunk

    classify, labels = Slow(**parts()), ["good", "bad", "film"]
    without = classify(inputs, candidate_labels=labels)
    with record() as recorded:
        assert classify(inputs, candidate_labels=labels) == without
    texts = 1 if isinstance(inputs, str) else len(inputs)
    assert counts() == expected("Slow", 1, texts, 3 * texts)
    assert 0.03 * texts <= seconds("preprocess") <= seconds("Slow") - seconds("forward")
    assert (parents(recorded)["preprocess", "Slow"], traces(recorded)) == (texts, 1)


def test_generating_text_is_one_forward(record):
    generate = pipeline("text-generation")
    with record() as recorded:
        generate("a good", max_new_tokens=4, min_new_tokens=4, do_sample=False)
    assert counts() == expected("TextGenerationPipeline", 1, 1)
    assert traces(recorded) == 1


def test_two_kinds_in_one_component_stay_apart(record):
    classify, tag = pipeline(), pipeline("token-classification")
    with record(), otel_ml.component("serve"):
        classify("good"), tag("good")
    tagging = {f"{stage}[TokenClassificationPipeline]": 1 for stage in STAGES}
    assert counts() == {"serve": 1, **expected(CLASSIFIER, 1, 1), "TokenClassificationPipeline": 1, **tagging}


def test_a_subclass_may_go_through_the_lazy_results_itself_or_hand_them_on(record):
    with record():

        class Eager(Own):
            def __call__(self, texts):
                return list(super().__call__(text for text in texts))

        class Lazy(Own):
            def __call__(self, texts):
                return map(str, super().__call__(text for text in texts))

        for kind in (Eager, Lazy):
            assert len(list(kind(**parts())(TEXTS))) == 5
    assert counts() == {"Eager": 1, **expected("Lazy", 1, 10)}


@pytest.mark.parametrize("inputs", [lambda: "", lambda: ["good", ""], lambda: (t for t in ["good", ""])])
def test_a_failure_is_the_stages_and_the_pipelines(record, inputs):
    own = Own(**parts())
    with record() as recorded:
        with pytest.raises(KeyError, match="theirs"):
            list(own(inputs()))
        own("good")
    assert counts(of="errors") == {"Own": 1, "preprocess": 1}
    assert parents(recorded)["Own", None] == 2


def test_the_program_may_go_on_after_a_bad_input(record):
    with record():
        results = iter(Own(**parts())(Texts(["", "good"])))
        with pytest.raises(KeyError):
            next(results)
        assert [next(results, None) is None for _ in range(3)] == [False, True, True]
    assert counts() == {**expected("Own", 2, 1), "preprocess": 2}


def test_a_loaders_workers_leave_nothing_of_their_own(record):
    classify = pipeline()
    with record() as recorded:
        assert classify(TEXTS, num_workers=1) == classify(TEXTS)
    assert counts() == {**expected(CLASSIFIER, 2, 10), "preprocess": 5}
    assert recorded.run.workers() == ["worker_0"]


def test_it_pickles_and_copies_as_before_and_is_not_kept_alive(record):
    signature = inspect.signature(pipeline())
    with record():
        classify = pipeline()
        list(classify(Texts()))
        assert inspect.signature(classify) == signature
        assert b"otel_ml" not in (pickled := pickle.dumps(classify))
        assert pickle.loads(pickled)("good") == copy.copy(classify)("good")
        reference = weakref.ref(classify)
        del classify
        gc.collect()
        assert reference() is None


@pytest.mark.parametrize("name", [None, "hf_pipeline", "transformers"])
def test_shutdown_undoes_every_patch_and_it_can_be_switched_off(record, name):
    owners = (Pipeline, TextClassificationPipeline, Own, PipelineIterator)
    before = attributes(*owners)
    with record(disabled_adapters=name):
        pipeline()("good")
        assert (attributes(*owners) != before) == bool(counts()) == (name is None)
    assert attributes(*owners) == before


def test_the_example(tmp_path):
    code = (ROOT / "examples" / "hf_sentiment.py").read_text()
    assert "otel_ml" not in code
    result = python(code, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR="run", HF_HUB_OFFLINE="1")
    assert len(result.stdout.splitlines()) == 2
    found = {row.name: row.count for row in components.read(Recorded(tmp_path / "run").run)}
    assert found == expected(CLASSIFIER, 21, 20 + 64, 20 + 8)
