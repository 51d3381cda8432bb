"""A marked class's subclasses are timed too."""

import dataclasses
import pickle
from abc import ABC, abstractmethod

import cloudpickle
import pytest

from otel_ml import component
from tests.adapters.stages.counting import counts


def stages(mark):
    @mark
    class Stage(ABC):
        def __init_subclass__(cls, /, label=None):
            super().__init_subclass__()
            cls.label = label

        @abstractmethod
        def predict(self, text): ...

        def fit(self):
            return self

    class Upper(Stage, label="upper"):
        def predict(self, text):
            return text.upper()

    class Twice(Upper):
        def predict(self, text):
            return 2 * super().predict(text)

        def fit(self):
            return super().fit()

    return Stage, Upper, Twice


@pytest.mark.parametrize(
    ("mark", "served", "fitted"),
    [
        (component, {"Upper": 1, "Twice": 1}, {"Stage": 1, "Twice": 1}),
        (component("stage"), {"stage": 2}, {"stage": 2}),
    ],
)
def test_an_override_counts_once_under_its_class_or_the_given_name(record, mark, served, fitted):
    base, upper, twice = stages(mark)
    with record():
        assert (upper().fit().predict("a"), twice().fit().predict("a")) == ("A", "AA")
    assert (counts(), counts("train")) == (served, fitted)
    assert upper.label == "upper"
    with pytest.raises(TypeError, match="abstract"):
        base()


def test_a_subclasss_own_mark_wins_also_for_its_subclasses(record):
    @component("mine")
    class Mine(stages(component)[1]):
        def predict(self, text):
            return text

    class Further(Mine):
        def predict(self, text):
            return text

    with record():
        Mine().predict("a"), Further().predict("a")
    assert counts() == {"mine": 2}


def test_a_class_that_is_copied_or_sent_by_value(record):
    @dataclasses.dataclass(slots=True)
    @component
    class Base:
        def __call__(self):
            return 1

    class Derived(Base):
        def __call__(self):
            return 2

    sent = pickle.loads(cloudpickle.dumps(stages(component)[2]))
    with record():
        assert (Derived()(), sent().predict("a")) == (2, "AA")
    assert counts() == {"Derived": 1, "Twice": 1}
