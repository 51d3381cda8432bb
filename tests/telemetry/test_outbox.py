import threading
import time

from otel_ml.telemetry.outbox import Outbox


def blocked(outbox):
    started, release = threading.Event(), threading.Event()
    outbox.put(lambda: (started.set(), release.wait()))
    started.wait()
    return release


def test_a_full_outbox_drops_its_oldest_and_counts_them(warnings_said):
    outbox, done = Outbox("somewhere", 3), []
    release = blocked(outbox)
    for number in range(10):
        outbox.put(lambda number=number: done.append(number))
    release.set()
    outbox.close()
    assert (done, outbox.dropped, len(warnings_said())) == ([8, 9], 8, 1)


def test_a_precious_job_makes_its_caller_wait_and_says_so(warnings_said):
    outbox, done = Outbox("somewhere", 3), []
    threading.Timer(0.05, blocked(outbox).set).start()
    for number in range(10):
        outbox.put(lambda number=number: done.append(number), precious=True)
    outbox.close()
    assert (done, outbox.dropped) == (list(range(10)), 0)
    assert "waits" in warnings_said()[0]


def test_others_never_push_a_precious_job_out():
    outbox, done = Outbox("somewhere", 2), []
    release = blocked(outbox)
    outbox.put(lambda: done.append("precious"), precious=True)
    for number in range(10):
        outbox.put(lambda number=number: done.append(number))
    release.set()
    outbox.close()
    assert (done, outbox.dropped, outbox.precious_dropped) == (["precious", 9], 9, 0)


def test_waiting_ends_when_the_jobs_do_or_when_one_is_stuck():
    outbox = Outbox("somewhere", 100)
    for _ in range(200):
        outbox.put(int)
        assert outbox.wait_while_it_moves(60)
    release = blocked(outbox)
    assert not outbox.wait_while_it_moves(0.01)
    release.set()
    assert outbox.close()


def test_closing_gives_up_at_the_deadline():
    outbox = Outbox("somewhere", 100)
    release = blocked(outbox)
    outbox.put(print, items=5)
    outbox.close(time.monotonic())
    release.set()
    outbox.thread.join()
    assert outbox.dropped == 6
