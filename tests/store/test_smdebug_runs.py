"""We read what smdebug wrote."""

import json
import math
import pickle

import numpy as np
import pytest

from otel_ml import FileReader, create_trial, get_collection_files, load_collections, open_run
from otel_ml.collections import CollectionManager, modes
from otel_ml.store import errors
from otel_ml.store.run import StepState
from otel_ml.tensors import summarize
from tests.smdebug_oracle import DATA

RUNS = DATA / "runs"
WEIGHT = "Net_fc1.weight"
SIGNED, UNSIGNED = [-1, 2, -3, 4], [1, 2, 3, 4]


def plain(item):
    if isinstance(item, complex):
        return [plain(item.real), plain(item.imag)]
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def describe(array):
    items, text = array.ravel().tolist(), array.dtype.kind == "U"
    total = None if text else plain(sum(items))
    return {
        "dtype": "str" if text else array.dtype.name,
        "shape": list(array.shape),
        "sum": pytest.approx(total, rel=1e-9, abs=1e-12) if isinstance(total, float) else total,
        "first": [plain(item) for item in items[:4]],
    }


def describe_record(tensor, step, worker):
    mode, mode_step = tensor.trial.mode_modestep(step)
    record = {"step": step, "mode": mode.name, "mode_step": mode_step, "worker": worker}
    for (name, absolute), value in tensor.reduction_values(step, worker=worker).items():
        record.setdefault("reductions", {})["abs_" * absolute + name] = describe(value)
    try:
        record["value"] = describe(tensor.value(step, worker=worker))
    except errors.TensorUnavailableForStep:
        try:
            record["shape"] = list(tensor.shape(step, worker=worker))
        except errors.ShapeUnavailableForStep:
            assert "reductions" in record
    return record


def describe_run(run):
    """Our reading, in the form of the oracle's."""
    listed = load_collections(get_collection_files(run.path)[0]).collections
    return {
        "finished": run.loaded_all_steps,
        "num_workers": run.num_workers,
        "workers": run.workers(),
        "modes": sorted(mode.name for mode in run.modes()),
        "steps": {mode.name: run.steps(mode) for mode in modes},
        "incomplete_steps": sorted(set(run.steps(show_incomplete_steps=True)) - set(run.steps())),
        "collections": {
            name: {
                "include_regex": collection.include_regex,
                "listed": sorted(listed[name].tensor_names),
                "tensor_names": run.tensor_names(collection=name),
            }
            for name, collection in run.collections().items()
        },
        "tensors": {
            tensor.name: [
                describe_record(tensor, step, worker)
                for step in tensor.steps(show_incomplete_steps=True)
                for worker in tensor.workers(step)
            ]
            for tensor in map(run.tensor, run.tensor_names())
        },
    }


@pytest.mark.parametrize("name", sorted(path.name for path in RUNS.iterdir()))
def test_we_see_what_smdebug_sees_except_where_it_is_wrong(name, caplog):
    expected = json.loads((DATA / "expected" / f"{name}.json").read_text())
    seen = describe_run(create_trial(RUNS / name))
    if name == "torch_raw_and_shape":
        for record in seen["tensors"][WEIGHT] + seen["tensors"]["Net_fc2.weight"]:
            value = record.pop("value")
            record["shape"] = value["shape"]
            mean = record["reductions"]["mean"]["first"][0]
            assert value["sum"].expected == pytest.approx(mean * math.prod(value["shape"]), rel=1e-5)
    if name == "writer_dtypes":
        complexes = [[number, 0] for number in SIGNED]
        misread = {"int8": SIGNED, "int16": SIGNED, "complex64": complexes}
        misread |= dict.fromkeys(["uint16", "uint32", "uint64"], UNSIGNED)
        misread |= {f"empty_{dtype}": [] for dtype in ("float32", "float64", "int64")}
        for tensor, first in misread.items():
            value = seen["tensors"].pop(tensor)[0]["value"]
            assert (value["dtype"], value["first"]) == (tensor.removeprefix("empty_"), first)
            del expected["tensors"][tensor]
    assert seen == expected
    assert not caplog.records


def test_steps_and_modes():
    run = create_trial(str(RUNS / "torch_modes"), name="mine")
    assert (run.name, run.run_id, run.attempts(), run.hyperparameters) == ("mine", "torch_modes", [1], {})
    assert create_trial(RUNS / "torch_modes", "second").name == "second"
    assert run.steps("eval") == run.steps(modes.EVAL) == [0, 2]
    assert (run.global_step("eval", 0), run.mode(4), run.mode_step(4)) == (4, modes.EVAL, 0)
    assert (run.global_step("eval", 50), run.global_step("global", 50), run.mode(99)) == (None, 50, None)
    assert run.tensor(WEIGHT).prev_steps(5) == [0, 2, 4]
    assert run.tensor(WEIGHT).prev_steps(4, 2) == [2, 4]
    assert list(run.tensor(WEIGHT).values("eval")) == [0, 2]
    assert create_trial(RUNS / "torch_modes", range_steps=(1, 4), cache=True).steps() == [2]
    assert len(run.step_table("train").steps) == 0
    with pytest.raises(TypeError, match="atempt"):
        create_trial(RUNS / "torch_modes", atempt=1)


def test_text_is_an_attempt_to_open_run_and_a_name_to_create_trial():
    path = RUNS / "torch_modes"
    assert (open_run(path, "1").name, create_trial(path, "2").name) == ("torch_modes", "2")
    with pytest.raises(FileNotFoundError, match="no attempt 2"):
        open_run(path, "2")
    with pytest.raises(ValueError, match="attempt must be a number"):
        open_run(path, "newest")


def test_choosing_tensor_names():
    run = create_trial(RUNS / "torch_modes")
    assert run.tensor_names(regex=["^Net.*bias$", "^relu_in"]) == [
        "Net_fc1.bias",
        "Net_fc2.bias",
        "relu_input_0",
    ]
    assert run.tensor_names(collection=run.collection("weights")) == [WEIGHT, "Net_fc2.weight"]
    assert len(run.tensor_names(step=0, collection="gradients")) == 4
    assert run.tensor_names(mode="eval", collection="gradients") == []
    assert run.tensor_names(step=99) == run.tensor_names(collection="none") == []
    assert "relu_input_0" in run.collection("all").tensor_names
    with pytest.raises(ValueError, match="not both"):
        run.tensor_names(regex="a", collection="weights")


@pytest.mark.parametrize(
    ("name", "ask", "error"),
    [
        ("torch_modes", lambda run: run.tensor("none"), errors.TensorUnavailable),
        ("torch_modes", lambda run: run.tensor(WEIGHT).value(1), errors.StepUnavailable),
        ("torch_modes", lambda run: run.tensor(WEIGHT).shape(99), errors.StepUnavailable),
        ("torch_modes", lambda run: run.tensor(WEIGHT).value(0, worker="none"), errors.InvalidWorker),
        (
            "torch_modes",
            lambda run: run.tensor(f"gradient/{WEIGHT}").value(4),
            errors.TensorUnavailableForStep,
        ),
        ("torch_modes", lambda run: run.tensor(WEIGHT).workers(99), errors.TensorUnavailableForStep),
        ("torch_modes", lambda run: run.wait_for_steps([0, 1]), errors.StepUnavailable),
        ("torch_modes", lambda run: run.wait_for_steps([0, 99]), errors.NoMoreData),
        ("torch_reductions", lambda run: run.tensor(WEIGHT).values(), errors.TensorUnavailableForStep),
        ("torch_reductions", lambda run: run.tensor(WEIGHT).summary(0), errors.TensorUnavailableForStep),
        ("torch_unfinished", lambda run: run.tensor(WEIGHT).value(3), errors.StepNotYetAvailable),
        ("torch_unfinished", lambda run: run.tensor(WEIGHT).value(0, "eval"), errors.StepNotYetAvailable),
    ],
)
def test_smdebugs_exceptions(name, ask, error):
    with pytest.raises(errors.RunError) as caught:
        ask(create_trial(RUNS / name))
    assert caught.type is error
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_has_passed_step():
    finished, live = create_trial(RUNS / "torch_modes"), create_trial(RUNS / "torch_unfinished")
    assert [finished.has_passed_step(step).name for step in (0, 1, 99)] == ["AVAILABLE", *["UNAVAILABLE"] * 2]
    assert [live.has_passed_step(step) for step in (2, 3)] == [
        StepState.AVAILABLE,
        StepState.NOT_YET_AVAILABLE,
    ]


def test_reductions_and_summaries_of_raw_values_equal_the_stored_ones():
    stored, raw = (create_trial(RUNS / name).tensor(WEIGHT) for name in ("torch_reductions", "torch_modes"))
    for name, absolute in [("mean", False), ("max", True), ("l2", False), ("l1_norm", False)]:
        expected = stored.reduction_value(0, name, abs=absolute)
        assert raw.reduction_value(0, name, abs=absolute) == pytest.approx(float(expected), rel=1e-5)
    assert raw.summary(0) == summarize(raw.value(0))
    assert raw.summary_steps("eval") == [0, 2]


def test_labels_and_predictions():
    run = create_trial(RUNS / "xgboost_all")
    assert run.labels(0)[0][:5].tolist() == [1, 1, 1, 1, 0]
    assert np.array_equal(run.predictions(0), [run.tensor("predictions").value(0)])
    assert run.inputs(0) == []


@pytest.mark.parametrize(
    ("name", "mode", "tensor"),
    [
        ("torch_modes", "train", "CrossEntropyLoss_output_0"),
        ("keras_fit", "train", "loss"),
        ("mxnet_gluon", "train", "softmaxcrossentropyloss0_output_0"),
        ("xgboost_all", "global", "train-logloss"),
    ],
)
def test_the_loss_is_found_under_each_frameworks_name(name, mode, tensor):
    run = create_trial(RUNS / name)
    expected = run.tensor(tensor).values(mode)
    steps, values = run.scalars("loss")
    assert steps.tolist() == list(expected) != []
    assert values == pytest.approx([value.mean() for value in expected.values()])
    assert "loss" in run.scalar_names("train")


def test_only_single_numbers_are_scalars():
    run = create_trial(RUNS / "writer_dtypes")
    assert run.scalar_names() == ["name with spaces/é:0", "python_float", "python_int", "zero_d"]
    assert run.scalars("python_int")[1].tolist() == [7]
    assert run.scalars("float32")[1].size == run.scalars("none")[1].size == 0


def test_file_reader_yields_what_the_trial_has():
    run = create_trial(RUNS / "torch_modes")
    records = list(FileReader(next(RUNS.glob("torch_modes/events/000000000006/*"))).read_tensors())
    assert sorted(record[0] for record in records) == run.tensor_names(step=6)
    for name, step, data, mode, mode_step in records:
        assert (step, mode, mode_step) == (6, modes.TRAIN, 4)
        assert np.array_equal(data, run.tensor(name).value(6))
    assert list(FileReader(next(RUNS.glob("torch_json_config/tensorboard/EVAL/*"))).read_tensors()) == []


def test_collection_files():
    files = get_collection_files(RUNS / "torch_two_workers")
    assert [file.rsplit("/", 1)[1] for file in files] == [
        f"worker_{rank}_collections.json" for rank in (0, 1)
    ]
    assert load_collections(files[1]) == CollectionManager.load(files[1])
