import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import DropAggregation

from otel_ml.collections import (
    NON_HISTOGRAM_COLLECTIONS,
    NON_REDUCTION_COLLECTIONS,
    PYTORCH_REGEXES,
    Collection,
    ReductionConfig,
    SaveConfig,
    SaveConfigMode,
    modes,
)
from otel_ml.collections.collection import has_histogram, is_reducible
from otel_ml.telemetry import names


def test_json_is_smdebugs():
    collection = Collection(
        "weights",
        include_regex=["weight"],
        tensor_names=["b", "a"],
        reduction_config=ReductionConfig(save_raw_tensor=True),
        save_config={modes.TRAIN: SaveConfigMode()},
    )
    assert json.loads(collection.to_json()) == {
        "name": "weights",
        "include_regex": ["weight"],
        "tensor_names": ["a", "b"],
        "reduction_config": {"save_raw_tensor": True, "reductions": "", "save_shape": False},
        "save_config": {
            "TRAIN": {"save_interval": 500, "save_steps": [], "start_step": 0, "end_step": None},
            "EVAL": None,
            "PREDICT": None,
            "GLOBAL": None,
        },
        "save_histogram": True,
    }
    loaded = Collection.from_json(collection.to_json())
    assert loaded == collection
    assert loaded.tensor_names == {"a", "b"}


def test_a_stored_collection_needs_only_a_name_and_may_have_extra_keys():
    assert Collection.from_dict({"name": "a", "later": 1}) == Collection("a")


@pytest.mark.parametrize(
    "field",
    [
        {"include_regex": "x"},
        {"tensor_names": ["x"]},
        {"reduction_config": ReductionConfig()},
        {"save_config": SaveConfig()},
        {"save_histogram": False},
    ],
)
def test_equality_sees_every_field_and_the_hash_only_the_name(field):
    assert Collection("a", **field) != Collection("a")
    assert hash(Collection("a", **field)) == hash(Collection("a"))


def test_members_are_listed_or_found_by_regex():
    collection = Collection("c", include_regex="relu")
    collection.include(["^fc", "bias$"])
    collection.add_tensor(SimpleNamespace(name="dense/kernel:0"))
    collection.add_tensor(["a+b", "gone"])
    collection.remove_tensor_name("gone")
    collection.remove_tensor_name("never there")
    candidates = ["my_relu_1", "fc1", "a_fc1", "x.bias", "dense/kernel:0", "a+b", "aab", "gone"]
    assert [name for name in candidates if not collection.matches(name)] == ["a_fc1", "aab", "gone"]
    assert collection.has_tensor_name("a+b")
    assert not collection.has_tensor_name("fc1")


def test_the_callers_list_is_not_changed():
    patterns = ["a"]
    Collection("c", include_regex=patterns).include("b")
    assert patterns == ["a"]


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        ("Net_fc1.weight", ["weights"]),
        ("Net_fc1.bias", ["biases"]),
        ("gradient/Net_fc1.weight", ["gradients"]),
        ("CrossEntropyLoss_output_0", ["losses"]),
        ("CrossEntropyLoss_input_0", []),
    ],
)
def test_pytorch_regexes_sort_smdebugs_names(tensor, expected):
    assert [
        name for name, regex in PYTORCH_REGEXES.items() if Collection(name, regex).matches(tensor)
    ] == expected


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Collection(3),
        lambda: Collection("a", include_regex=3),
        lambda: Collection("a", tensor_names="abc"),
        lambda: Collection("a", tensor_names=[1]),
        lambda: Collection("a", reduction_config="min"),
        lambda: Collection("a", save_config=3),
        lambda: Collection("a", save_config={modes.TRAIN: 3}),
        lambda: Collection("a", save_histogram="false"),
        lambda: Collection("a").include(3),
        lambda: Collection("a").add_tensor(SimpleNamespace(name=None)),
    ],
)
def test_wrong_types_are_refused(mistake):
    with pytest.raises(TypeError):
        mistake()


def test_a_bad_regex_is_refused_when_given():
    collection = Collection("a")
    with pytest.raises(ValueError, match=r"'\*weight' is not a regular expression"):
        collection.include(["fine", "*weight"])
    assert collection.include_regex == []


def test_scalar_collections_are_never_reduced_or_histogrammed():
    scalars = {
        "losses",
        "metrics",
        "sm_metrics",
        "feature_importance",
        "average_shap",
        "tensorflow_summaries",
    }
    assert scalars == NON_REDUCTION_COLLECTIONS == NON_HISTOGRAM_COLLECTIONS
    assert not any(is_reducible(Collection(name)) or has_histogram(Collection(name)) for name in scalars)
    assert is_reducible(Collection("weights"))
    assert has_histogram(Collection("weights"))
    assert not has_histogram(Collection("weights", save_histogram=False))


@given(st.text(min_size=1, max_size=300))
def test_instrument_names_are_legal_and_stay_distinct(name):
    alike = {name, name.upper(), name.lower(), f"{name} ", f"{name}_", "x" * 300 + name, "x" * 301 + name}
    instruments = {Collection(each).instrument_name.lower() for each in alike}
    assert len(instruments) == len(alike)
    assert all(re.fullmatch(r"[a-z][-_./a-z0-9]{0,254}", each) for each in instruments)


def through(view, collection):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], views=[view], shutdown_on_exit=False)
    histogram = provider.get_meter("test").create_histogram(collection.instrument_name)
    for tensor in "ab":
        histogram.record(1.5, {names.TENSOR_NAME: tensor, names.MODE: "train", names.RANK: 0, "stray": 1})
    data = reader.get_metrics_data()
    return data.resource_metrics[0].scope_metrics[0].metrics if data else []


@pytest.mark.parametrize("name", ["weights", "Relu [*] é"])
def test_the_view_filters_attributes_and_sets_the_aggregation(name):
    collection = Collection(name)
    (metric,) = through(collection.view(), collection)
    assert metric.name == collection.instrument_name
    assert [(point.scale, dict(point.attributes)) for point in metric.data.data_points] == [
        (3, {names.TENSOR_NAME: tensor, names.MODE: "train", names.RANK: 0}) for tensor in "ab"
    ]


def test_overrides_rename_merge_and_drop():
    collection = Collection("gradients")
    assert collection.instrument_name == f"{names.TENSOR_PREFIX}gradients"
    (metric,) = through(collection.view(name="merged", attribute_keys=[names.MODE]), collection)
    assert (metric.name, [point.count for point in metric.data.data_points]) == ("merged", [2])
    assert not through(collection.view(aggregation=DropAggregation()), collection)


def test_importing_collections_and_settings_loads_nothing_heavy():
    code = """if True:
        import sys
        before = set(sys.modules)
        import otel_ml.settings
        otel_ml.settings.resolve({"collections": "weights"}, {})
        print(*{name.partition(".")[0] for name in set(sys.modules) - before})
    """
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "otel_ml" in loaded
    assert not {"numpy", "opentelemetry", "json", "tomllib", "tomli", "argparse"} & set(loaded)
