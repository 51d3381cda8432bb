"""What every adapter must keep to. Subclass `Conformance` as `Test...`, and describe the framework."""

import copy
import gc
import pickle
import random
import threading
import traceback
import weakref
from abc import ABC, abstractmethod

import numpy as np
import pytest

import otel_ml
from tests.recorded import Recorded, python

STEPS = 12


class Trouble(Exception):
    """The user's own error."""


class Conformance(ABC):
    module = None  # The framework's, by which its adapter is known.

    @abstractmethod
    def build(self):
        """Seed the framework and return a new model."""

    @abstractmethod
    def train(self, model, steps, on_step=lambda number: None):
        """Train as a user would, using randomness, and return each step's loss.

        Call `on_step` from as deep within each step as a user's code can be.
        """

    @abstractmethod
    def weights(self, model):
        """NumPy copies, by the names that they must be recorded under."""

    @abstractmethod
    def random_state(self):
        """Of the framework's own generators, in a form that compares with ==."""

    @abstractmethod
    def patchable(self):
        """The framework's classes, modules and hook tables that an adapter might change."""

    def outcome(self):
        random.seed(0)
        np.random.seed(0)
        model = self.build()
        losses = self.train(model, STEPS)
        return losses, {name: array.tobytes() for name, array in self.weights(model).items()}

    def generators(self):
        return random.getstate(), pickle.dumps(np.random.get_state()), self.random_state()

    def snapshot(self):
        return [dict(each if isinstance(each, dict) else vars(each)) for each in self.patchable()]

    @pytest.mark.parametrize("settings", [{}, {"collections": "all", "save_interval": 1}])
    def test_results_and_generators_are_bit_identical(self, record, settings):
        off = self.outcome(), self.generators()
        with record(**settings) as recorded:
            outcome = self.outcome()
        assert (outcome, self.generators()) == off
        assert recorded.counts == {"train": STEPS}

    def test_steps_and_losses_are_exact(self, record):
        with record() as recorded:
            losses, _ = self.outcome()
        assert recorded.numbers("loss") == recorded.traced() == list(range(STEPS))
        assert recorded.values("loss") == losses
        assert int(recorded.points("ml.step.duration")[-1]["count"]) == STEPS

    def test_weights_are_those_before_the_update(self, record):
        with record() as recorded:
            model = self.build()
            before = self.weights(model)
            self.train(model, 2)
        for name, array in before.items():
            assert recorded.summary(name) == otel_ml.summarize(array)

    def test_pickles_and_copies_are_free_of_us(self, record):
        with record(collections="all"):
            model = self.build()
            otel_ml.watch(model)
            self.train(model, 2)
            pickles = [pickle.dumps(model), pickle.dumps(copy.deepcopy(model))]
        for pickled in pickles:
            assert b"otel_ml" not in pickled
            np.testing.assert_equal(self.weights(pickle.loads(pickled)), self.weights(model))

    def test_shutdown_leaves_nothing_behind(self, record):
        self.outcome()  # The framework may patch itself when it is first used.
        before, threads = self.snapshot(), threading.enumerate()
        with record() as recorded:
            self.outcome()
            assert self.snapshot() != before
        assert self.snapshot() == before
        assert set(threading.enumerate()) <= set(threads)
        self.outcome()
        assert recorded.counts == {"train": STEPS}

    def test_init_again_is_harmless(self, record):
        with record() as recorded:
            model = self.build()
            self.train(model, 3)
            patched = self.snapshot()
            for _ in range(5):
                otel_ml.init(out_dir=recorded.folder, quiet=True)
                otel_ml.init()
            assert self.snapshot() == patched
            self.train(model, 3)
        assert recorded.traced() == list(range(6))
        assert recorded.run.attempts() == [1]

    def test_a_model_from_an_earlier_run_is_recorded_by_the_next(self, record):
        with record() as first:
            model = self.build()
            self.train(model, 3)
        with record() as second:
            self.train(model, 4)
        assert (first.counts, second.counts) == ({"train": 3}, {"train": 4})

    @pytest.mark.parametrize("error", [Trouble("theirs"), KeyboardInterrupt()], ids=["error", "interrupt"])
    def test_the_users_exceptions_pass_untouched(self, record, error):
        def fail(number):
            if number == 2:
                raise error

        with record() as recorded:
            model = self.build()
            with pytest.raises(type(error)) as caught:
                self.train(model, 5, fail)
            losses = self.train(model, 3)
        assert caught.value is error
        assert error.__context__ is None
        assert traceback.extract_tb(error.__traceback__)[-1].name == "fail"
        assert recorded.values("loss")[-3:] == losses
        assert not any(span.get("parentSpanId") for span in recorded.spans if span["name"] == "train step")

    def test_models_are_not_kept_alive(self, record):
        with record(collections="all"):
            models = []
            for _ in range(5):
                model = self.build()
                otel_ml.watch(model)
                self.train(model, 2)
                models.append(weakref.ref(model))
            del model
            gc.collect()
            assert [model() for model in models] == [None] * 5

    def test_it_can_be_switched_off(self, record, monkeypatch):
        monkeypatch.setenv("OTEL_ML_DISABLED_ADAPTERS", self.module)
        self.outcome()
        before = self.snapshot()
        with record() as recorded:
            self.outcome()
            assert self.snapshot() == before
        assert not recorded.folder.exists()

    def test_the_variable_alone_records_it(self, tmp_path):
        script = f"""
            import sys
            assert {self.module!r} not in sys.modules
            from {type(self).__module__} import {type(self).__name__} as Subject
            print(Subject().outcome()[0])
        """
        result = python(script, tmp_path, OTEL_ML_ENABLED="true")
        (folder,) = (tmp_path / "otel-ml-runs").iterdir()
        assert result.stdout.strip() == str(self.outcome()[0]) == str(Recorded(folder).values("loss"))
        assert f"{STEPS} train" in result.stderr
        assert f"otel-ml-runs/{folder.name}" in result.stderr
        summary = result.stderr[result.stderr.index("otel-ml") :]  # A framework's import may print too.
        assert max(map(len, summary.splitlines())) <= 80
