"""Steps, phases and values that are marked by hand."""

import asyncio
import contextlib
import functools
import inspect
import threading
import time
import weakref
from fractions import Fraction

import numpy as np
import pytest

import otel_ml
from otel_ml.recording import active
from otel_ml.testing import capture


def outline(captured):
    """Each span's name, parent and times."""
    names = {span["span_id"]: span["name"] for span in captured.spans()}
    return [(s["name"], names.get(s["parent_id"]), s["start"], s["end"]) for s in captured.spans()]


def errors(captured):
    return [span.get("error") for span in captured.spans("train step")]


def test_before_init_everything_passes_through():
    with otel_ml.step(), otel_ml.phase("forward"):
        otel_ml.save_scalar("a", object())
        otel_ml.save_tensor("a", object())
        otel_ml.watch(object())
    assert list(otel_ml.steps("abc")) == ["a", "b", "c"]
    assert otel_ml.get_collections() == {}
    otel_ml.shutdown()


def test_a_bad_mode_is_refused_with_what_is_allowed():
    with pytest.raises(ValueError, match="train, eval, predict"):
        otel_ml.step("validation")


def test_steps_count_from_zero_in_each_mode_and_wait_for_data():
    def batches():
        for number in range(3):
            captured.advance(1)
            yield number

    with capture() as captured:
        for _ in otel_ml.steps(batches()):
            with otel_ml.phase("forward"):
                captured.advance(2)
        with otel_ml.step(otel_ml.modes.EVAL):
            pass
    phases = {"data": 1, "forward": 2, "other": 0}
    assert captured.steps() == [
        {"step": n, "start": 3 * n, "duration": 3, "phases": phases} for n in range(3)
    ]
    attributes = {"ml.run.id": "test", "ml.rank": 0, "ml.mode": "eval", "ml.step": 0}
    ids = {"trace_id": 4, "span_id": 10, "parent_id": None}
    assert captured.spans()[9:] == [
        {"name": "eval step", **ids, "start": 9, "end": 9, "attributes": attributes}
    ]
    assert [
        (point["attributes"]["ml.mode"], point["attributes"]["ml.phase"], point["count"], point["sum"])
        for point in captured.points("ml.phase.duration")
    ] == [
        ("eval", "other", 1, 0),
        ("train", "data", 3, 3),
        ("train", "forward", 3, 6),
        ("train", "other", 3, 0),
    ]


def test_a_real_runs_spans_are_in_unix_time(record):
    began = time.time_ns()
    with record() as recorded, otel_ml.step():
        pass
    assert began - 10**9 < int(recorded.spans[0]["endTimeUnixNano"]) < time.time_ns() + 10**9


def test_steps_is_sized_reusable_and_keeps_no_batch(record):
    with record() as recorded:
        batches = otel_ml.steps([1, 2])
        assert (len(batches), list(batches), list(batches)) == (2, [1, 2], [1, 2])
        for batch in otel_ml.steps(np.ones(1) for _ in range(2)):
            reference = weakref.ref(batch)
            del batch
            assert reference() is None
    assert recorded.counts == {"train": 6}


def test_a_loop_that_is_left_early_ends_its_step(record):
    with record() as recorded:
        for _ in otel_ml.steps(range(5)):
            break
        assert active.step.get() is None
        kept = otel_ml.steps(range(5))
        next(kept)
        list(otel_ml.steps(range(3)))
        next(otel_ml.steps(range(5), mode="eval"))
    assert recorded.counts == {"train": 5, "eval": 1}


def test_nested_phases_count_once_and_nest_as_spans():
    with capture() as captured, otel_ml.step(), otel_ml.phase("forward"):
        captured.advance(1)
        with otel_ml.phase("attention"):
            captured.advance(2)
    assert captured.steps()[0]["phases"] == {"forward": 1, "attention": 2, "other": 0}
    assert outline(captured) == [
        ("train step", None, 0, 3),
        ("forward", "train step", 0, 3),
        ("attention", "forward", 1, 3),
    ]


def test_a_step_inside_a_step():
    @otel_ml.step
    def train_step():
        captured.advance(1)
        with otel_ml.step("eval"):
            captured.advance(2)

    with capture() as captured:
        for _ in otel_ml.steps(range(2)):
            train_step()
    assert [step["duration"] for step in captured.steps() + captured.steps("eval")] == [1, 1, 2, 2]
    assert outline(captured)[:3] == [
        ("train step", None, 0, 3),
        ("data", "train step", 0, 0),
        ("eval step", None, 1, 3),
    ]


def test_an_error_marks_the_step_but_its_message_stays_here():
    def batches():
        yield 1
        raise OSError("secret")

    with capture() as captured:
        with pytest.raises(KeyError), otel_ml.step(), otel_ml.phase("forward"):
            raise KeyError("secret")
        with pytest.raises(OSError, match="secret"):
            list(otel_ml.steps(batches()))
    assert errors(captured) == ["KeyError", None, "OSError"]
    assert "secret" not in str(captured.spans())


def test_decorators_keep_each_kind_of_function():
    @otel_ml.step("eval")
    @otel_ml.phase("work")
    def plain(x: int, *, y=1):
        """Documented."""
        return x + y

    @otel_ml.step("eval")
    @otel_ml.phase("work")
    async def coroutine():
        await asyncio.sleep(0)
        captured.advance(1)
        return 2

    @otel_ml.step("eval")
    @otel_ml.phase("work")
    def generator():
        try:
            sent = yield 1
        except KeyError:
            sent = "thrown"
        captured.advance(2)
        yield sent
        return "end"

    with capture() as captured:
        assert (plain(1), plain.__doc__, str(inspect.signature(plain))) == (
            2,
            "Documented.",
            "(x: int, *, y=1)",
        )
        assert inspect.iscoroutinefunction(coroutine) and asyncio.run(coroutine()) == 2
        first, second = generator(), generator()
        assert (next(first), next(second), active.step.get()) == (1, 1, None)
        assert (first.send("sent"), second.throw(KeyError())) == ("sent", "thrown")
        with pytest.raises(StopIteration, match="end"):
            next(first)
        second.close()
    assert [step["phases"]["work"] for step in captured.steps("eval")] == [0, 1, 2, 2]
    assert not any("error" in span for span in captured.spans())


def test_a_phase_is_named_after_any_callable():
    with capture() as captured, otel_ml.step():
        assert (otel_ml.phase(abs)(-1), otel_ml.phase(functools.partial(pow, 2))(3)) == (1, 8)
    assert list(captured.steps()[0]["phases"]) == ["abs", "other", "partial"]


def test_an_async_generator_may_be_closed_from_another_task(record):
    @otel_ml.step("predict")
    async def stream():
        for token in range(5):
            otel_ml.save_scalar("token", token)
            yield token

    async def main():
        tokens = stream()
        assert [await anext(tokens), await asyncio.ensure_future(anext(tokens))] == [0, 1]
        assert active.step.get() is None
        await asyncio.ensure_future(tokens.aclose())
        return [token async for token in otel_ml.steps(aiter(stream()), mode="eval")]

    with record() as recorded:
        assert asyncio.run(main()) == list(range(5))
    assert recorded.counts == {"predict": 2, "eval": 5}
    assert recorded.values("token", "predict") == [1, 4]


@pytest.mark.parametrize("shared", [False, True], ids=["a marker each", "one marker"])
def test_tasks_keep_their_own_steps(shared):
    marker = otel_ml.step("predict")

    async def request(number):
        with marker if shared else otel_ml.step("predict"):
            with otel_ml.phase(f"phase {number}"):
                for _ in range(number + 1):
                    await asyncio.sleep(0)
                captured.advance(1)
            otel_ml.save_scalar("number", number)

    async def main():
        await asyncio.gather(*map(request, range(4)))

    with capture() as captured:
        asyncio.run(main())
    assert captured.scalars("predict") == {"number": {n: n for n in range(4)}}
    phases = [step["phases"] for step in captured.steps("predict")]
    assert phases == [{f"phase {n}": n + 1, "other": 0} for n in range(4)]


def test_threads_lose_no_step_and_mix_none(record):
    marker = otel_ml.step()

    def work(number):
        for _ in range(2500):
            with marker, otel_ml.phase(f"thread {number}"):
                otel_ml.save_scalar("thread", number)

    with record() as recorded:
        threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert recorded.numbers("thread") == list(range(10_000))
    for number in range(4):
        assert (
            (recorded.phases()[f"thread {number}"] >= 0) == np.equal(recorded.values("thread"), number)
        ).all()


def test_values_saved_between_steps_belong_to_the_last(record):
    with record(collections="default") as recorded:
        otel_ml.save_scalar("before", 1)
        for number in range(3):
            with otel_ml.step():
                pass
            otel_ml.save_scalar("loss", number)
            otel_ml.save_tensor("after", np.full(2, number))
    assert recorded.counts == {"train": 3}
    assert (recorded.numbers("before"), recorded.numbers("loss")) == ([0], [0, 1, 2])
    assert {step: value[0] for step, value in recorded.run.tensor("after").values().items()} == {0: 0, 2: 2}
    assert recorded.run.tensor("scalar/loss").value(2) == 2


def test_a_tensor_is_read_at_once_and_only_when_due(record):
    class Counted:
        reads = 0

        def __array__(self, *arguments, **options):
            Counted.reads += 1
            return np.ones(1)

    with record(collections="attention", save_interval=4) as recorded:
        array = np.zeros(3)
        for number in otel_ml.steps(range(8)):
            otel_ml.save_tensor("map", array, collection="attention")
            array += 1
            reads, _ = Counted.reads, otel_ml.save_tensor("counted", Counted())
            assert (Counted.reads > reads) == (number % 4 == 0)
    assert recorded.run.tensor("map").value(4).tolist() == [4, 4, 4]
    assert recorded.run.tensor_names() == recorded.run.tensor_names(collection="attention") == ["map"]
    assert len(recorded.points("ml.tensor.attention")) == 2


def test_a_tensor_or_scalar_that_is_saved_rarely_is_not_missed(record):
    with record() as recorded:
        for number in otel_ml.steps(range(3000)):
            if number == 2037:
                otel_ml.save_tensor("rare", np.ones(3) * 1j)
                otel_ml.save_scalar("rare", 7)
    assert recorded.summary("rare", 2037).count == 3
    assert [point["ml.tensor.part"] for point in recorded.points("ml.tensor.default")] == ["magnitude"]
    assert [point["asDouble"] for point in recorded.points("ml.scalar")] == [7]


@pytest.mark.parametrize(
    "value", [1, True, np.float16(1), np.int8(1), np.ones((1, 1)), np.array(1), Fraction(1)]
)
def test_any_single_number_is_a_scalar(value):
    with capture() as captured, otel_ml.step():
        otel_ml.save_scalar("one", value)
    assert captured.scalars() == {"one": {0: 1}}


@pytest.mark.parametrize(
    ("save", "name", "value"),
    [
        *(
            (otel_ml.save_scalar, "bad", value)
            for value in ("0.5", None, [1], np.ones(2), np.ones(0), 1j, 10**400)
        ),
        *((otel_ml.save_scalar, "bad", value) for value in (np.array("1"), np.complex64(1j))),
        *(
            (otel_ml.save_tensor, "bad", value)
            for value in ("text", None, object(), [[1], [1, 2]], {"a": "text"})
        ),
        *(
            (save, name, 1.0)
            for save in (otel_ml.save_scalar, otel_ml.save_tensor)
            for name in (3, "", ["a"], "\ud800")
        ),
    ],
)
def test_what_cannot_be_recorded_is_skipped_with_one_warning(record, warnings_said, save, name, value):
    with record(save_interval=1) as recorded:
        for _ in otel_ml.steps(range(3)):
            save(name, value)
            otel_ml.save_scalar("good", 1)
    (warning,) = warnings_said()
    assert "not recorded" in warning and repr(name) in warning
    assert recorded.run.scalar_names() == ["good"] and recorded.run.tensor_names() == ["scalar/good"]


def test_names_stay_text(record):
    name = '../<b>"é\n\x1b[2J'
    with record(collections=[otel_ml.Collection(name)]) as recorded, otel_ml.step(), otel_ml.phase(name):
        otel_ml.save_scalar(name, 1)
        otel_ml.save_tensor(name, np.ones(1), collection=name)
    assert name in recorded.phases() and recorded.values(name) == [1]
    assert recorded.run.tensor_names(collection=name) == [name]
    assert [path.name for path in recorded.folder.parent.iterdir()] == [recorded.folder.name]


def test_an_error_that_leaves_a_phase_and_the_loop_fails_the_step():
    with capture() as captured, pytest.raises(KeyError):
        for number in otel_ml.steps(range(5)):
            with contextlib.suppress(OSError), otel_ml.phase("forward"):
                raise OSError if number < 2 else KeyError
    assert errors(captured) == [None, None, "KeyError"]


def test_an_async_loop_that_is_left_early_ends_its_step_at_once(record):
    async def batches():
        while True:
            yield 1

    async def main():
        async for _ in otel_ml.steps(batches()):
            break
        with otel_ml.step():
            pass

    with record() as recorded:
        asyncio.run(main())
    assert recorded.counts == {"train": 2}


def test_a_tensor_may_be_saved_while_its_batch_is_fetched(record):
    def batches():
        for number in range(5):
            otel_ml.save_tensor("batch", np.array([number]), otel_ml.Collection("mine"))
            otel_ml.save_tensor("batch", np.array([number]), "also")
            yield number

    with record(collections="mine,also", save_interval=2) as recorded:
        list(otel_ml.steps(batches()))
    assert {step: value[0] for step, value in recorded.run.tensor("batch").values().items()} == {
        0: 0,
        2: 2,
        4: 4,
    }
    assert (
        recorded.run.tensor_names(collection="mine")
        == recorded.run.tensor_names(collection="also")
        == ["batch"]
    )


def test_a_tensor_saved_once_an_epoch_is_kept_each_time(record):
    with record(collections="default") as recorded:
        for _ in range(3):
            list(otel_ml.steps(range(7)))
            otel_ml.save_tensor("confusion", np.eye(2))
    assert recorded.run.tensor("confusion").steps() == [6, 13, 20]


@pytest.mark.parametrize(
    "settings", [{"include_regex": "1$"}, {"collections": [otel_ml.Collection("weights", "1$")]}]
)
def test_choosing_narrows_what_is_saved_but_not_what_is_measured(record, settings):
    with record(**settings) as recorded, otel_ml.step():
        for name in ("weight1", "weight2", "private"):
            otel_ml.save_tensor(name, np.ones(2))
    assert recorded.run.tensor_names() == ["weight1"]
    assert {point["ml.tensor.name"] for point in recorded.points("ml.reduction")} == {
        "weight1",
        "weight2",
        "private",
    }
