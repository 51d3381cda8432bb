"""Generators, tasks and threads: each call ends once, under the right parent, and leaves no context."""

import asyncio
import functools
import gc
import inspect
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace

import otel_ml
from otel_ml import component
from otel_ml.recording.components import Carried, Component, current
from otel_ml.recording.components import record as record_call
from otel_ml.telemetry.stamps import now
from otel_ml.testing import capture


@component
def stage():
    pass


@component
def tokens(count):
    for number in range(count):
        stage()
        yield number
    return "done"


@component
async def async_tokens(count):
    try:
        for number in range(count):
            await asyncio.sleep(0.002)
            stage()
            yield number
    finally:
        await asyncio.sleep(0)


@pytest.fixture(autouse=True)
def nothing_logged_or_leaked(caplog):
    yield
    assert not caplog.get_records("call")
    assert current() is None and not trace.get_current_span().get_span_context().is_valid


def seconds(span):
    return (span.end_time - span.start_time) / 1e9


def test_a_generator_is_one_call_and_its_consumer_is_outside(application):
    assert inspect.isgeneratorfunction(tokens) and inspect.isasyncgenfunction(async_tokens)
    with application.init():
        for _ in tokens(3):
            with application.tracer.start_as_current_span("consumer"):
                pass
    assert application.parents("") == {"tokens": None, "stage": "tokens", "consumer": None}
    assert (otel_ml.stats()["stage"]["count"], otel_ml.stats()["stage"]["pipeline"]) == (3, "tokens")


def test_a_generator_is_timed_to_its_first_item_and_to_its_end():
    @component("words")
    def words():
        for word in "abc":
            captured.advance(0.5)
            yield word

    with capture() as captured:
        for _ in words():
            captured.advance(1)
        stats = otel_ml.stats()["words"]
    (span,) = captured.spans()
    assert (span["end"], span["attributes"]["ml.component.time_to_first_item"]) == (4.5, 0.5)
    assert (stats["duration"]["max"], stats["first_item"]["max"]) == (4.5, 0.5)


def test_what_another_decorator_disguises_is_timed_as_it_runs():
    def disguised(function, run=lambda result: result):
        return component(functools.wraps(function)(lambda: run(function())))

    async def wait():
        captured.advance(1)
        return 1

    def items():
        stage()
        yield captured.advance(2)

    async def async_items():
        stage()
        yield captured.advance(3)

    async def main():
        return [await disguised(wait)()] + [item async for item in disguised(async_items)()]

    with capture() as captured:
        assert asyncio.run(main()) == [1, None] and disguised(wait, asyncio.run)() == 1
        assert list(disguised(items)()) == [None]
    lasted = [(s["name"].rpartition(".")[2], s["parent_id"], s["end"] - s["start"]) for s in captured.spans()]
    assert lasted == [
        *[("wait", None, 1), ("async_items", None, 3), ("stage", 2, 0)],
        *[("wait", None, 1), ("items", None, 2), ("stage", 5, 0)],
    ]


def test_send_throw_and_return_pass_through(record):
    @component
    def echo():
        try:
            return (yield (yield 1))
        except KeyError:
            yield "caught"
            raise

    with record() as recorded:
        stream = echo()
        assert (next(stream), stream.send("a")) == (1, "a")
        with pytest.raises(StopIteration, match="b"):
            stream.send("b")
        stream = echo()
        assert (next(stream), stream.throw(KeyError())) == (1, "caught")
        with pytest.raises(KeyError):
            next(stream)
    assert [span.get("error.type") for span in recorded.spans] == [None, "KeyError"]
    assert recorded.points("ml.component.time_to_first_item")[-1]["count"] == "2"


def test_an_item_is_not_kept_alive(record):
    @component
    def batches():
        yield set()

    @component
    async def async_batches():
        yield set()

    async def main():
        stream = async_batches()
        return weakref.ref(await anext(stream))()

    with record():
        stream = batches()
        item = weakref.ref(next(stream))
        assert item() is None and asyncio.run(main()) is None
        stream.close()


@pytest.mark.parametrize("ending", ["closed", "dropped", "closed by a thread"])
def test_a_generator_that_is_left_early_ends_once(application, ending):
    with application.init():
        stream = tokens(9)
        next(stream)
        if ending == "closed by a thread":
            with ThreadPoolExecutor() as pool:
                pool.submit(stream.close).result()
        elif ending == "closed":
            stream.close()
        del stream
        (span,) = application.named("tokens")
    assert span.status.is_ok and otel_ml.stats()["tokens"]["errors"] == 0


@pytest.mark.parametrize("ending", ["closed by a task", "dropped", "cancelled", "left to the loop"])
def test_an_async_generator_that_is_left_early_ends_once(application, ending):
    kept = []

    async def consume(stream):
        async for _ in stream:
            pass

    async def main():
        with application.tracer.start_as_current_span("request") as request:
            stream = async_tokens(10**6)
            await anext(stream)
            assert trace.get_current_span() is request and current() is None
            await asyncio.ensure_future(anext(stream))
            if ending == "closed by a task":
                await asyncio.ensure_future(stream.aclose())
            elif ending == "cancelled":
                await asyncio.gather(asyncio.wait_for(consume(stream), 0.01), return_exceptions=True)
            elif ending == "left to the loop":
                kept.append(stream)
            del stream
            await asyncio.sleep(0.01)
            assert trace.get_current_span() is request

    with application.init():
        asyncio.run(main())
        gc.collect()
    (span,) = application.named("async_tokens")
    assert span.status.is_ok and seconds(span) >= 0.004
    assert application.parents("") == {"request": None, "async_tokens": "request", "stage": "async_tokens"}


def test_a_block_in_a_generator_may_be_closed_by_another_task(application):
    async def stream():
        async with component("block"):
            yield 1

    async def main():
        await anext(begun := stream())
        await asyncio.ensure_future(begun.aclose())
        stage()

    with application.init():
        asyncio.run(main())
    assert len(application.named("block")) == 1 and otel_ml.stats()["stage"]["pipeline"] == "stage"


def test_tasks_keep_their_own_parents_though_they_share_a_marker(application):
    shared = component("shared")

    async def request(number):
        with component(f"pipeline {number}"), shared:
            await asyncio.sleep(0.001 * (5 - number))
            await asyncio.to_thread(stage)

    async def main():
        await asyncio.gather(*map(request, range(5)))

    with application.init():
        asyncio.run(main())
    traces = {}
    for span in application.named(""):
        traces.setdefault(span.context.trace_id, []).append(span)
    assert len(traces) == 5
    for inner, middle, outer in traces.values():
        assert (inner.parent.span_id, middle.parent.span_id) == (
            middle.context.span_id,
            outer.context.span_id,
        )
        assert inner.attributes["ml.pipeline.name"] == outer.name


def test_a_task_that_outlives_its_pipeline_is_no_part_of_it(record):
    async def background():
        stage()

    async def main():
        with component("start-up"):
            task = asyncio.ensure_future(background())
        await task

    with record():
        asyncio.run(main())
    assert otel_ml.stats()["stage"]["pipeline"] == "stage"


def test_no_call_is_lost_between_threads(record):
    pipeline = component("pipeline")(lambda: stage())
    threads = [threading.Thread(target=lambda: [pipeline() for _ in range(10_000)]) for _ in range(6)]
    interval = sys.getswitchinterval()
    with record() as recorded:
        sys.setswitchinterval(1e-4)
        try:
            for thread in threads:
                thread.start()
            while any(thread.is_alive() for thread in threads):
                otel_ml.stats()
                time.sleep(0.005)
        finally:
            sys.setswitchinterval(interval)
    assert [each["count"] for each in otel_ml.stats().values()] == [60_000, 60_000]
    assert [point["count"] for point in recorded.points("ml.component.duration")[-2:]] == ["60000", "60000"]


def test_an_adapter_can_carry_a_call_to_a_thread_and_add_finished_ones(application):
    with application.init(), component("pipeline"), ThreadPoolExecutor() as pool:
        pool.submit(Carried().run, stage).result()
        at = now()
        remote = record_call(Component("remote"), at, at + 2000, outer=current(), error="OSError")
        record_call(Component("inner"), at, at + 1000, outer=remote)
    parents = {"pipeline": None, "stage": "pipeline", "remote": "pipeline", "inner": "remote"}
    assert application.parents("") == parents
    assert (otel_ml.stats()["remote"]["errors"], otel_ml.stats()["inner"]["duration"]["sum"]) == (1, 1e-6)
