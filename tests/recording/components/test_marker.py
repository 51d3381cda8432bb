"""`component` on each kind of thing, and what it refuses."""

import asyncio
import copy
import dataclasses
import functools
import inspect
import math
import pickle
import weakref

import numpy as np
import pytest

import otel_ml
from otel_ml import component


@component
def tokenize(text: str, lower: bool = True) -> list[str]:
    """Split it."""
    return text.split()


@component
class Model:
    def __init__(self, factor=2):
        self.factor = factor

    def __call__(self, batch):
        return [self.scale(each) for each in batch]

    def predict(self, batch):
        return self(batch)

    def fit(self, batch):
        return self

    def scale(self, value):
        return value * self.factor


def counts():
    return {name: figures["count"] for name, figures in otel_ml.stats().items()}


def test_what_is_marked_keeps_its_signature_type_and_pickles(record):
    assert str(inspect.signature(tokenize)) == "(text: str, lower: bool = True) -> list[str]"
    assert (tokenize.__name__, tokenize.__doc__) == ("tokenize", "Split it.")
    assert tokenize("before init") == ["before", "init"]
    with record():
        assert pickle.loads(pickle.dumps(tokenize)) is tokenize
        for model in (pickle.loads(pickle.dumps(Model(3))), copy.deepcopy(Model(3))):
            assert type(model) is Model and vars(model) == {"factor": 3} and model([1]) == [3]
        with pickle.loads(pickle.dumps(component("block"))):
            pass
    assert counts() == {"Model": 2, "block": 1}


def test_no_model_is_kept_alive(record):
    with record():
        for _ in range(200):
            model = Model()
            model([1])
            with component("serve"):
                model([1])
        gone = weakref.ref(model)
        model([1])
        del model
        assert gone() is None


def test_a_class_counts_a_call_once_and_its_fitting_apart(record):
    @component("Wider")
    class Wider(Model):
        def __call__(self, batch):
            return super().__call__(batch)

    with record():
        Model().fit([1]).predict([1])
        Model().scale(1)
        Wider().predict([1])
    stats = otel_ml.stats()
    assert [(part["mode"], part["count"]) for part in stats["Model"]["parts"]] == [
        ("predict", 1),
        ("train", 1),
    ]
    assert (stats["Model"]["mode"], stats["Wider"]["count"]) == ("predict", 1)


def test_a_class_that_is_not_callable_has_its_public_methods_timed(record):
    class Base:
        async def __call__(self, value):
            return value

    @component
    class Inherits(Base):
        pass

    @component
    class Splitter:
        def split(self, text):
            return list(self.words(text))

        def words(self, text):
            yield from text.split()

        @property
        def size(self):
            return 1

    with record():
        assert Splitter().split("a b") == list(Splitter().words("a b")) and Splitter().size == 1
        assert asyncio.run(Inherits()(1)) == asyncio.run(Base()(1)) == 1
    assert inspect.iscoroutinefunction(Inherits.__call__)
    assert counts() == {"Splitter": 2, "Inherits": 1}


def test_static_methods_and_a_class_that_is_copied_afterwards(record):
    @component
    class Cleaner:
        @staticmethod
        def clean(text):
            return text.strip()

    class Base:
        def split(self, text):
            return text.split()

    @dataclasses.dataclass(slots=True)
    @component
    class Splitter(Base):
        lower: bool = True

    with record():
        assert Splitter().split(Cleaner.clean(" a b ")) == ["a", "b"]
    assert counts() == {"Cleaner": 1, "Splitter": 1}


def test_methods_objects_and_partials_are_named(record):
    class Service:
        @component
        def plain(self):
            return self

        @component
        @classmethod
        def of_class(cls):
            return cls

        @component(buckets=[1])
        @staticmethod
        def static():
            return 1

    class Waiter:
        async def __call__(self):
            await asyncio.sleep(0.01)

    with record():
        service = Service()
        assert (service.plain(), service.of_class(), service.static()) == (service, Service, 1)
        component(functools.partial(math.pow, 2))(3)
        asyncio.run(component(Waiter())())
    assert set(counts()) == {"Service.plain", "Service.of_class", "Service.static", "pow", "Waiter"}
    assert otel_ml.stats()["Waiter"]["duration"]["max"] >= 0.009


def test_properties_and_data_sets(record):
    class Service:
        @component
        @property
        def size(self):
            return self._size

        @size.setter
        def size(self, value):
            self._size = value

        @component("load")
        @functools.cached_property
        def model(self):
            return object()

    @component
    class Squares:
        def __getitem__(self, index):
            return index**2

    with record():
        service = Service()
        service.size = 3
        assert (service.size, Squares()[3]) == (3, 9) and service.model is service.model
    assert counts() == {"Service.size": 1, "load": 1, "Squares": 1}


def test_the_outermost_names_the_pipeline_and_modes_are_inherited(record):
    with record() as recorded:
        with component("serve"), component("middle"):
            tokenize("a")
        with component("learn", mode="train"):
            tokenize("a")
        with otel_ml.step("eval"):
            tokenize("a")
    keys = ("ml.pipeline.name", "ml.mode")
    found = [span for span in recorded.spans if span["name"] == "tokenize"]
    points = [p for p in recorded.points("ml.component.duration") if p["ml.component.name"] == "tokenize"]
    expected = {("serve", "predict"), ("learn", "train"), ("tokenize", "eval")}
    for items in (found, points):
        assert {tuple(item[key] for key in keys) for item in items} == expected
    names = {span["spanId"]: span["name"] for span in recorded.spans}
    assert [names.get(span.get("parentSpanId")) for span in found] == ["middle", "learn", None]


def test_an_error_passes_untouched_and_is_counted_without_its_message(record):
    error = KeyError("an input")

    @component
    def fails(kind):
        raise kind

    with record() as recorded:
        with pytest.raises(KeyError) as caught, component("serve"):
            fails(error)
        with pytest.raises(KeyboardInterrupt):
            fails(KeyboardInterrupt)
    assert caught.value is error
    assert {name: each["errors"] for name, each in otel_ml.stats().items()} == {"serve": 1, "fails": 1}
    failed = [span for span in recorded.spans if span.get("error.type") == "KeyError"]
    assert [span["status"]["code"] for span in failed] == [2, 2]
    assert "an input" not in str(recorded.spans)
    points = [p for p in recorded.points("ml.component.duration") if p["ml.component.name"] == "fails"]
    assert {point.get("error.type") for point in points} == {"KeyError", None}


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ([1, 2, 3], 3),
        (np.zeros((5, 2)), 5),
        ({"ids": np.zeros((4, 9))}, 4),
        ("text", None),
        (np.float32(1), None),
        ({}, None),
        (7, None),
    ],
)
def test_batch_size_where_it_is_plain(record, batch, size):
    class Stage:
        @component
        def run(self, batch, other=()):
            pass

    with record() as recorded:
        Stage().run(batch, [1])
        Stage().run(batch=batch)
    assert [span.get("ml.batch.size") for span in recorded.spans] == [size, size]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"buckets": [1, 0.5]}, "buckets must .* 0.5 follows 1"),
        ({"buckets": [1, 1]}, "buckets must .* 1 follows 1"),
        ({"buckets": ["0.1", 1]}, "buckets must .* holds '0.1'"),
        ({"buckets": [math.nan]}, "buckets must .* holds nan"),
        ({"buckets": [True]}, "buckets must .* holds True"),
        ({"buckets": "1,2"}, "buckets must .* it is '1,2'"),
        ({"buckets": 5}, "buckets must .* it is 5"),
        ({"buckets": []}, "buckets must .* holds none"),
        ({"buckets": range(10**12)}, "buckets must .* more than 200"),
        ({"histogram": "my latency"}, "histogram must be a metric's name.*'my latency'"),
        ({"histogram": "1st"}, "histogram must be a metric's name"),
        ({"histogram": ["a"]}, "histogram must be a metric's name"),
        ({"histogram": "ml.step.duration"}, "histogram must be a name of your own"),
        ({"mode": "serve"}, "mode must be .*'serve'"),
        ({"name": ""}, "name must be text"),
        ({"name": 5}, "name must be text.* 5"),
    ],
)
def test_bad_input_is_refused_where_it_is_declared(arguments, said):
    with pytest.raises(ValueError, match=said):
        component(**{"name": "stage", **arguments})


def test_a_long_name_is_cut_with_one_warning(record, warnings_said):
    with record():
        for ending in "ab":
            with component("x" * 200 + ending):
                pass
    assert counts() == {"x" * 200: 2}
    assert ["cut to 200 characters" in warning for warning in warnings_said()] == [True]


def test_what_cannot_be_timed_is_refused():
    with pytest.raises(ValueError, match="needs a name"), component():
        pass
    with pytest.raises(TypeError, match="takes a function or a class"):
        component("stage")(5)
    with pytest.raises(TypeError, match="nothing to time in Empty"):
        component(type("Empty", (), {}))
