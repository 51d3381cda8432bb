"""What `otel_ml.Adapter` does for a subclass."""

import copy
import functools
import inspect
import math
import pickle
import traceback
from contextlib import contextmanager, suppress
from importlib import import_module

import cloudpickle
import pytest

import otel_ml
from otel_ml import _faults
from otel_ml.testing import capture


def noting(seen):
    def hook(*args):
        seen.append(args)
        yield

    return hook


@pytest.fixture
def toy(site):
    site.install("""
        class Toy(otel_ml.Adapter):
            def instrument(self):
                toy.adapter = self
    """)
    return import_module("toy")


@pytest.fixture
def adapted(toy):
    @contextmanager
    def adapted(**settings):
        with capture(**settings) as captured:
            yield toy.adapter, captured

    return adapted


def test_every_kind_of_function_is_hooked_and_restored(toy, adapted):
    fit, version, seen = toy.fit, toy.version, []
    before = dict(vars(toy.Model)), fit.__code__, dict(fit.__kwdefaults__), dict(vars(fit))
    signature, source = inspect.signature(fit), inspect.getsource(fit)

    def hook(*args, **kwargs):
        seen.append((args, kwargs, (yield)))

    with adapted() as (adapter, _):
        for owner, name in [(toy, "fit"), (toy, "version"), (toy.Model, "double"), (toy.Model, "make")]:
            adapter.around(owner, name, hook)
        model, made = fit([], scale=2), toy.Model.make()
        assert (version(), model.double(2)) == (1, 4)
        assert (inspect.signature(fit), inspect.getsource(fit), fit.__doc__) == (signature, source, "Trains.")
        assert pickle.loads(pickle.dumps(fit)) is fit
        kept = toy.Model.double
    assert (fit([2]).loss, kept(3)) == (0.5, 6)
    assert seen == [(([],), {"scale": 2}, model), ((toy.Model,), {}, made), ((), {}, 1), ((2,), {}, 4)]
    assert (vars(toy.Model), fit.__code__, fit.__kwdefaults__, vars(fit)) == before


def test_a_hooked_function_still_lists_its_arguments(toy, adapted):
    before = [inspect.getfullargspec(each) for each in (toy.fit, toy.Model.learn, toy.Model().learn)]
    with adapted() as (adapter, _):
        adapter.around(toy, "fit", noting([]))
        adapter.around(toy.Model, "learn", noting([]))
        assert [
            inspect.getfullargspec(each) for each in (toy.fit, toy.Model.learn, toy.Model().learn)
        ] == before


def test_an_inherited_method_is_found_where_python_would_find_it(toy, adapted):
    class Hooked(toy.Model):
        pass

    class Mixin(toy.Model):
        def learn(self, batch):
            return "mixed in"

    class Both(Hooked, Mixin):
        pass

    seen, both = [], Both()
    with adapted() as (adapter, _):
        for name in ("learn", "double", "make"):
            adapter.around(Hooked, name, noting(seen))
        assert (both.learn(1), both.double(2), type(both.make())) == ("mixed in", 4, Both)
        assert toy.Model().learn(2) == 0.5
    assert seen == [(both, 1), (2,), (Both,)]
    assert "learn" not in vars(Hooked)


def test_whatever_else_a_class_may_hold_is_called_as_before(toy, adapted):
    class Odd(list):
        root = math.sqrt
        half = functools.partialmethod(toy.Model.learn, 2)

    seen, odd = [], Odd()
    with adapted() as (adapter, _):
        for name in ("root", "half", "append"):
            adapter.around(Odd, name, noting(seen))
        assert (odd.root(4), odd.half(), odd.append(1), odd) == (2, 0.5, None, [1])
    assert seen == [(4,), (odd,), (odd, 1)]


def test_what_is_hooked_can_be_pickled_by_name_and_by_value(toy, adapted):
    toy.root, toy.Child = math.sqrt, type("Child", (toy.Model,), {"__module__": "toy"})
    hooked, seen = [(toy, "fit"), (toy, "root"), (toy.Model, "old"), (toy.Child, "learn")], []
    with adapted() as (adapter, _):
        for owner, name in hooked:
            adapter.around(owner, name, noting(seen))
            assert pickle.loads(pickle.dumps(getattr(owner, name))) is getattr(owner, name)
        cloudpickle.register_pickle_by_value(toy)
        try:
            pickled = cloudpickle.dumps((toy.fit, toy.root, toy.Child))
        finally:
            cloudpickle.unregister_pickle_by_value(toy)
    fit, root, child = pickle.loads(pickled)
    assert (fit([2]).loss, root(4), child().learn(4), seen) == (0.5, 2, 0.25, [])


def test_a_warning_still_points_at_the_programs_line(toy, adapted):
    def hook(*args):
        yield

    with adapted() as (adapter, _), pytest.warns(UserWarning) as caught:
        adapter.around(toy.Model, "old", hook)
        toy.Model().old()
        adapter.around(toy, "old", hook)
        toy.old()
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_two_hooks_nest_and_one_may_pass(toy, adapted):
    seen, code = [], toy.fit.__code__

    def inner(batches):
        if batches:
            seen.append("inner")
            yield

    def outer(batches):
        seen.append("outer")
        yield

    with adapted() as (adapter, _):
        adapter.around(toy, "fit", inner)
        adapter.around(toy, "fit", outer)
        assert (toy.fit([2]).loss, toy.fit([]).loss) == (0.5, 0)
    assert (seen, toy.fit.__code__) == (["outer", "inner", "outer"], code)


@pytest.mark.parametrize("given", [((), {}), (([],), {}), ((), {"callbacks": []})], ids=str)
def test_an_argument_is_replaced_however_it_was_given(toy, adapted, given):
    losses = []

    def hook(*args, **kwargs):
        yield {"callbacks": [lambda model: losses.append(model.loss)]}

    with adapted() as (adapter, _):
        adapter.around(toy, "fit", hook)
        toy.fit([1, 2], *given[0], **given[1])
    assert losses == [1, 0.5]


@pytest.mark.parametrize("error", [KeyError(), StopIteration(), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("swallowing", [False, True])
def test_the_programs_exception_passes_whatever_the_hook_does(toy, adapted, error, swallowing):
    def hook(*args):
        with suppress(*[BaseException][:swallowing]), adapter.loop() as loop:
            loop.begin_step()
            yield

    def fail(model):
        raise error.with_traceback(None)

    with adapted() as (adapter, captured):
        adapter.around(toy, "fit", hook)
        with pytest.raises(type(error)) as caught:
            toy.fit([1], [fail])
    assert caught.value is error
    assert error.__context__ is None
    frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    assert frames[-1] == "fail"
    assert "hook" not in frames
    assert [step.get("failed", False) for step in captured.steps()] == [isinstance(error, Exception)]


def test_a_contained_callback_harms_neither_the_run_nor_a_pickle(toy, record, monkeypatch, warnings_said):
    monkeypatch.setattr(_faults, "strict", False)
    calls = []
    with record():
        callback = toy.adapter.contained(lambda model: calls.append(model.loss) or model.missing)
        assert toy.fit([1, 2], [callback]).loss == 0.5
        pickled = pickle.dumps(callback)
        assert not any(each(1, model=2) for each in (pickle.loads(pickled), copy.deepcopy(callback)))
    toy.fit([4], [callback])
    assert calls == [1, 0.5]
    assert b"otel_ml" not in pickled
    assert len(warnings_said()) == 1


def test_a_loops_steps_follow_each_other_without_a_gap(adapted):
    with adapted(save_interval=2) as (adapter, captured):
        due = []
        with adapter.loop() as loop:
            for number in (5, 6, 7):
                loop.begin_step(number=number)
                due.append(loop.tensors_due)
                captured.advance(1)
                loop.end_step()
                captured.advance(0.5)
            loop.begin_step("eval")
            captured.advance(2)
        loop.begin_step()
    assert [(step["step"], step["duration"]) for step in captured.steps()] == [(5, 1), (6, 1.5), (7, 1.5)]
    assert [step["duration"] for step in captured.steps("eval")] == [2]
    assert due == [False, True, False]


def test_a_framework_that_only_calls_back_after_each_step(toy, adapted):
    def hook(batches):
        with adapter.loop() as loop:
            loop.begin_step()
            yield {"callbacks": [lambda model: loop.begin_step()]}
            loop.cancel_step()

    with adapted() as (adapter, captured):
        adapter.around(toy, "fit", hook)
        toy.fit([1, 2])
        toy.fit([1])
    assert [step["step"] for step in captured.steps()] == [0, 1, 2]
    assert len(captured.spans()) == 3


def test_inside_the_users_step_nothing_counts_twice(adapted):
    with adapted() as (adapter, captured):
        for _ in otel_ml.steps(range(2)):
            with adapter.loop() as loop:
                for number in range(5):
                    loop.begin_step(number=number)
    assert [step["step"] for step in captured.steps()] == [0, 1]


@pytest.mark.parametrize(("numbered", "found"), [(True, []), (False, ["loss_spike"])])
def test_step_zero_tells_the_rules_of_a_new_model(adapted, numbered, found):
    with adapted() as (adapter, captured):
        for first, length in [(1, 300), (500, 300)]:
            with adapter.loop() as loop:
                for number in range(length):
                    loop.begin_step(number=number if numbered else None)
                    otel_ml.save_scalar("loss", first * 0.995**number)
    assert [finding["rule"] for finding in captured.findings()] == found


def test_the_users_hyperparameters_stand(adapted):
    with adapted(hyperparameters={"depth": 1}) as (adapter, captured):
        adapter.save_hyperparameters({"depth": 2, "rate": float("inf")})
        adapter.save_hyperparameters({"rate": 3})
    assert captured.hyperparameters() == {"depth": 1, "rate": "Infinity"}


def test_an_instance_made_by_hand_says_how_to_get_one_that_works(toy, adapted):
    with adapted() as (adapter, _), pytest.raises(RuntimeError, match="entry point group"):
        type(adapter)().loop()
