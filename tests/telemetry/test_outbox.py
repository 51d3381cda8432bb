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


def test_a_lossless_one_makes_the_caller_wait_and_says_so(warnings_said):
    outbox, done = Outbox("somewhere", 3, lossless=True), []
    threading.Timer(0.05, blocked(outbox).set).start()
    for number in range(10):
        outbox.put(lambda number=number: done.append(number))
    outbox.close()
    assert (done, outbox.dropped) == (list(range(10)), 0)
    assert "waits" in warnings_said()[0]


def test_closing_gives_up_at_the_deadline():
    outbox = Outbox("somewhere", 100)
    release = blocked(outbox)
    outbox.put(print, items=5)
    outbox.close(time.monotonic())
    release.set()
    outbox.thread.join()
    assert outbox.dropped == 6
