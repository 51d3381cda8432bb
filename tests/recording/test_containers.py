import collections
import dataclasses
import enum
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

import otel_ml
from otel_ml import Collection, SaveConfig
from otel_ml.recording import containers
from otel_ml.recording.containers import leaves

A, B = np.array([1.0, -2.0]), np.zeros((2, 3))
Pair = collections.namedtuple("Pair", "first second")
Colour = enum.Enum("Colour", "RED")


@dataclasses.dataclass(slots=True)
class Layer:
    weight: object
    label: str = "text"
    unset: object = dataclasses.field(init=False)


class Watched(dict):
    """Counts how often it is gone through."""

    walks = 0

    def items(self):
        self.walks += 1
        return super().items()


@pytest.mark.parametrize(
    ("value", "names"),
    [
        ({"a": A, "b": {"c": [A, B]}}, ["x/a", "x/b/c/0", "x/b/c/1"]),
        ((A, None, "text", len, Layer, object(), [], ["a"], 3), ["x/0", "x/8"]),
        ([A, A], ["x/0", "x/1"]),
        (Pair(1, 2.0), ["x/first", "x/second"]),
        ([Pair(1, 2)], ["x/0/first", "x/0/second"]),
        (Layer([Layer(A)]), ["x/weight/0/weight"]),
        (MappingProxyType({"a": SimpleNamespace(b=collections.deque([A]))}), ["x/a/b/0"]),
        ({"a": [1, 2], "b": [[1], [2]], "c": [1, A]}, ["x/a", "x/b", "x/c/0", "x/c/1"]),
        ({Colour.RED: A, ("a", 1): A, object(): A, "\ud800": A}, ["x/RED", "x/a/1", "x/2", "x/?"]),
        ({1: A, "1": B}, ["x/1", "x/1#1"]),
        ({}, []),
    ],
)
def test_a_leaf_is_named_by_its_path(value, names):
    assert list(leaves("x", value)) == names


@pytest.mark.parametrize(
    "value",
    [
        A,
        3,
        [],
        [1, 2.5, np.float32(1)],
        (1, 2),
        [[1, 2], (3, 4)],
        [np.array(1.0), np.array(2.0)],
        ["a"],
        None,
    ],
)
def test_what_is_one_array_stays_one(value):
    ((name, leaf),) = leaves("x", value).items()
    assert name == "x" and leaf is value


def test_a_container_that_holds_itself_is_gone_through_once(warnings_said):
    inner = [A]
    outer = {"inner": inner, "b": B}
    inner += [outer, inner]
    assert list(leaves("x", outer)) == ["x/inner/0", "x/b"]
    assert not warnings_said()


def nested(depth, width=1):
    value = [A]
    for _ in range(depth):
        value = [value] * width
    return value


@pytest.mark.parametrize(
    ("excess", "kept", "limit"),
    [
        (nested(5000), 1, "a depth of 32"),
        (nested(30, width=2), containers.MAX_LEAVES, "10,000 arrays"),
        ([None] * 200_000, 1, "100,000 items"),
        ({"k" * 1000: A}, 1, "1,000 characters"),
    ],
    ids=["deep", "many", "long", "wordy"],
)
def test_limits_keep_what_fits_and_warn_once(warnings_said, excess, kept, limit):
    found = leaves("x", {"first": A, "excess": excess})
    assert len(found) == kept and found["x/first"] is A
    (warning,) = warnings_said()
    assert "'x'" in warning and limit in warning


def test_leaves_go_to_their_collections(record, warnings_said):
    params = {"dense": {"weight": B, "bias": A}, "count": 3}
    with record(collections=["weights", "biases", "gradients", "default"]) as recorded, otel_ml.step():
        otel_ml.save_tensor("params", params)
        otel_ml.save_tensor("grads", params, "gradients")
    names = recorded.run.tensor_names
    assert names(collection="weights") == ["params/dense/weight"]
    assert names(collection="biases") == ["params/dense/bias"]
    assert names(collection="default") == ["params/count"]
    assert names(collection="gradients") == ["grads/count", "grads/dense/bias", "grads/dense/weight"]
    assert recorded.run.tensor("params/dense/bias").value(0).tolist() == [1, -2]
    assert recorded.values("grad_norm") == [pytest.approx(14**0.5)]
    assert not warnings_said()


@pytest.mark.parametrize(
    ("settings", "due"), [({}, [0, 2, 10, 100, 200]), ({"save_interval": 90}, [0, 90, 180])]
)
def test_a_container_is_not_opened_on_other_steps(record, settings, due):
    params = Watched(a=A)
    with record(collections="default", **settings) as recorded:
        for _ in otel_ml.steps(range(250)):
            otel_ml.save_tensor("params", params)
    assert recorded.run.tensor("params/a").steps() == due
    assert params.walks == len(due)


def test_a_leaf_may_come_late_and_have_its_own_schedule(record):
    late = Collection("late", "/b$", save_config=SaveConfig(save_interval=7))
    with record(collections=[late]) as recorded:
        for number in otel_ml.steps(range(20)):
            otel_ml.save_tensor("x", {"a": A, "b": B if number > 3 else None})
    assert recorded.run.tensor_names() == ["x/b"]
    assert recorded.run.tensor("x/b").steps() == [7, 14]


def test_a_container_that_is_saved_rarely_is_not_missed(record):
    with record(collections="default") as recorded:
        for value in ({}, (A, B), (A, B)):
            list(otel_ml.steps(range(7)))
            otel_ml.save_tensor("x", value)
    assert recorded.run.tensor("x/1").steps() == [13, 20]


class Broken(dict):
    def items(self):
        raise OSError("the file is closed")


@pytest.mark.parametrize(
    ("value", "reason"),
    [({"a": "text"}, "holds no array"), (Broken(), "is closed"), ({"a": [[1], []]}, "shape")],
)
def test_what_cannot_be_read_costs_one_warning(record, warnings_said, value, reason):
    with record(save_interval=1) as recorded:
        for _ in otel_ml.steps(range(3)):
            otel_ml.save_tensor("bad", value)
            otel_ml.save_tensor("good", [A])
    (warning,) = warnings_said()
    assert "'bad" in warning and reason in warning
    assert recorded.run.summary_names() == ["good/0"]
