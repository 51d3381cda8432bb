"""SIGTERM does to the program what it would without us, and the record is saved first."""

import http.client
import os
import signal
import sys
import time

import pytest

import otel_ml
from otel_ml.recording import signals
from tests.faults.programs import STEPS, eventually, result_when_off, shown, training
from tests.tools import free_ports

KILLED = -signal.SIGTERM
WAITS = "if step == 500: pause('ready')"
UNCOMPILED = "sys.modules['otel_ml.recording._sigterm'] = None"
DEADLOCK = """
import ctypes
def stick(library):
    mutex = ctypes.create_string_buffer(256)
    library.pthread_mutex_lock(mutex)
    say("ready")
    library.pthread_mutex_lock(mutex)
"""


def assert_saved(program, *, handled=False, steps=501):
    (note,) = program.notes("failure")
    assert (note.step, note.data["phase"], note.data["error"]) == (500, "forward", "SIGTERM")
    assert note.data["handled"] == handled
    assert program.recorded.counts == {"train": steps}
    assert set(range(480, 500)) <= set(program.recorded.traced())


@pytest.mark.parametrize("before", ["", UNCOMPILED], ids=["compiled", "uncompiled"])
def test_with_no_handler_the_process_dies_of_it_at_once(start, capsys, before):
    fault = "if step == 500: signal.raise_signal(signal.SIGTERM); say('survived')"
    program = start(training(before=before, fault=fault, end="say('survived')")).finish(KILLED)
    assert_saved(program)
    assert not program.out and program.recorded.run.finished
    assert "SIGTERM in forward of train step 500" in program.summary
    assert "SIGTERM in forward of train step 500" in shown(program.folder, capsys)


def test_a_second_one_from_the_launcher_does_not_cut_the_saving_short(start):
    program = start(training(fault=WAITS)).until("ready")
    while program.process.poll() is None:
        program.signal(signal.SIGTERM)
        time.sleep(0.002)
    assert_saved(program.finish(KILLED))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("action", "status", "steps"),
    [
        ("sys.exit(7)", 7, 501),
        ("os._exit(8)", 8, 500),
        ("signal.signal(number, previous); os.kill(os.getpid(), number)", KILLED, 501),
    ],
)
def test_the_programs_own_handler_runs_once_and_decides(start, when, action, status, steps):
    handler = f"""
    def own(number, frame):
        say("handled", frame.f_code.co_name)
        {action}
    previous = signal.signal(signal.SIGTERM, own)
    assert previous is signal.SIG_DFL
    """
    fault = f"assert signal.getsignal(signal.SIGTERM) is own\n{WAITS}"
    program = start(training(fault=fault, **{when: handler})).until("ready")
    program.signal(signal.SIGTERM).finish(status)
    assert program.said("handled") in ("pause", "say")
    assert_saved(program, handled=True, steps=steps)


def test_a_program_that_goes_on_is_recorded_to_its_end(start):
    fault = """
    if step == 100: signal.signal(signal.SIGTERM, lambda *_: say("handled once"))
    if step == 500: signal.raise_signal(signal.SIGTERM)
    """
    program = start(training(fault=fault)).finish()
    assert (program.said("handled"), program.result) == ("once", result_when_off())
    assert_saved(program, handled=True, steps=600)
    assert "which the program handled" in program.summary and "ended on" not in program.summary


def test_an_ignored_one_stays_ignored(start):
    ignore, send = "signal.signal(signal.SIGTERM, signal.SIG_IGN)", "signal.raise_signal(signal.SIGTERM)"
    program = start(training(before=ignore, fault=send)).finish()
    assert program.result == result_when_off() and not program.notes("failure")


def test_an_event_loops_handler_is_called_once(start):
    end = """
    import asyncio
    async def main():
        calls = []
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, calls.append, 1)
        signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(0.4)
        say("calls", len(calls))
    asyncio.run(main())
    """
    assert start(training(steps=3, end=end)).finish().said("calls") == "1"


@pytest.mark.parametrize("before", ["", UNCOMPILED], ids=["compiled", "uncompiled"])
def test_a_main_thread_that_is_stuck_in_c(start, before):
    program = start(training(before=DEADLOCK + before, fault="if step == 500: stick(ctypes.CDLL(None))"))
    time.sleep(0.1 * bool(program.until("ready")))
    assert_saved(program.signal(signal.SIGTERM).finish(KILLED))


def test_stuck_in_c_the_record_is_saved_though_the_programs_handler_cannot_run(start):
    before = DEADLOCK + "signal.signal(signal.SIGTERM, lambda *_: None)"
    program = start(training(before=before, fault="if step == 500: stick(ctypes.CDLL(None))")).until("ready")
    program.signal(signal.SIGTERM)
    eventually(lambda: program.notes("failure") and 499 in program.recorded.traced())
    assert program.process.poll() is None
    assert_saved(program, handled=True, steps=500)


@pytest.mark.skipif(sys.platform != "linux", reason="the timer is Linux's")
@pytest.mark.parametrize("part", ["after", "fault"], ids=["before any step", "in a step"])
def test_it_dies_even_if_the_gil_is_never_released(start, part):
    program = start(training(before=DEADLOCK, **{part: "stick(ctypes.PyDLL(None))"}))
    time.sleep(0.1 * bool(program.until("ready")))
    program.signal(signal.SIGTERM).finish(KILLED)


def test_a_run_that_another_thread_started(start):
    code = training(fault=WAITS).replace("\ntrain()", "\nthreading.Thread(target=train).start()")
    code = code.replace(
        "otel_ml.init('run')", "(t := threading.Thread(target=otel_ml.init, args=['run'])).start(); t.join()"
    )
    assert_saved(start(code).until("ready").signal(signal.SIGTERM).finish(KILLED))


def test_a_backend_gets_the_last_steps_and_the_totals(start, receiver):
    program = start(training("", fault=WAITS), OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint).until("ready")
    program.signal(signal.SIGTERM).finish(KILLED)
    assert {499, 500} <= {span["ml.step"] for span in receiver.spans if span["name"] == "train step"}
    assert [span["ml.incident.phase"] for span in receiver.spans if span["name"] == "failure"] == ["forward"]
    assert receiver.points("ml.step.duration")[-1]["count"] == "501"


def test_a_backend_that_hangs_costs_the_folder_nothing(start, receiver):
    receiver.answering.clear()
    program = start(training(fault=WAITS), OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint).until("ready")
    assert_saved(program.signal(signal.SIGTERM).finish(KILLED))


def test_the_workers_of_a_pool_that_is_terminated(start):
    code = """
    import multiprocessing, otel_ml
    def work(number):
        with otel_ml.step("predict"):
            return number
    otel_ml.init("run")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(work, range(30), 1)
    """
    run = start(code).finish().recorded.run
    assert sum(len(run.step_table("predict", worker).steps) for worker in run.workers()) == 30


SERVICE = """
import otel_ml
otel_ml.init("run")

@otel_ml.component
def model():
    return b"ok"

def wsgi(environment, start_response):
    start_response("200 OK", [])
    return [model()]

async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": model()})
"""
SERVERS = {
    "uvicorn": "uvicorn script:asgi --lifespan off --host 127.0.0.1 --port {}",
    "uvicorn workers": "uvicorn script:asgi --lifespan off --host 127.0.0.1 --port {} --workers 2",
    "gunicorn": "gunicorn script:wsgi --bind 127.0.0.1:{} --workers 2 --threads 2 --no-control-socket",
    "preloaded": "gunicorn script:wsgi --bind 127.0.0.1:{} --workers 2 --preload --no-control-socket",
}


@pytest.mark.parametrize("server", SERVERS)
def test_a_server_loses_no_count(start, receiver, server):
    (port,) = free_ports(1)
    command = ["-m", *SERVERS[server].format(port).split()]
    program = start(SERVICE, command=command, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint)

    def ask():
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=90)
        try:
            connection.request("GET", "/")
            return connection.getresponse().read()
        except ConnectionRefusedError:
            assert program.process.poll() is None, program.stderr
        finally:
            connection.close()

    assert [eventually(ask) for _ in range(30)] == [b"ok"] * 30
    program.signal(signal.SIGTERM).finish(KILLED if server == "uvicorn" else 0)
    totals = {
        point["startTimeUnixNano"]: int(point.get("count", 0))
        for point in receiver.points("ml.component.duration")
    }
    assert sum(totals.values()) == 30


def test_shutdown_leaves_the_signals_as_they_were(record):
    def state():
        table = [
            (signals.in_table(number), signals.in_system(number))
            for number in (signal.SIGINT, signal.SIGTERM)
        ]
        return table, signals.core.signal, signals.core.getsignal, len(os.listdir("/dev/fd"))

    before = state()
    with record():
        with otel_ml.step():
            assert state() != before
        assert signal.getsignal(signal.SIGTERM) == before[0][1][0]
    assert state() == before


def test_signals_that_the_program_blocks_stay_pending(start):
    end = """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1), os.kill(os.getpid(), signal.SIGTERM)
    say("got", signal.sigwait([signal.SIGUSR1]).name, *(each.name for each in signal.sigpending()))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    """
    program = start(training(end=end), OPENBLAS_NUM_THREADS=1).finish(-signal.SIGTERM)
    assert program.said("got") == "SIGUSR1 SIGTERM" and program.recorded.counts == {"train": STEPS}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("SIGTERM", "number, frame"), ("SIGALRM", "*_"), ("SIGUSR1", "_, __, more=None")],
)
def test_what_a_handler_raises_amid_our_work_reaches_the_program(start, name, parameters):
    before = f"""
    from otel_ml.recording import pipeline
    class Preempted(Exception): ...
    def handler({parameters}):
        raise Preempted
    def tabulate(mode, rows, *rest, real=pipeline.tabulate):
        if len(rows) > 50 and threading.current_thread() is threading.main_thread() and not sent:
            sent.append(True)
            signal.raise_signal(signal.{name})
        return real(mode, rows, *rest)
    pipeline.tabulate, sent = tabulate, []
    signal.signal(signal.{name}, handler)
    """
    program = start(training(before=before), _OTEL_ML_STRICT=0).finish(1)
    assert not program.warnings and program.notes("failure")[-1].data["error"] == "Preempted"


def test_a_program_that_closes_every_file_keeps_those_that_it_opens_next(start):
    end = """
    otel_ml.get_collections()  # It waits until the run's own files are written, and closed.
    os.closerange(3, 1024)
    files = [open(f"file-{number}", "w+") for number in range(20)]
    otel_ml.shutdown()
    say("sizes", {os.fstat(file.fileno()).st_size for file in files})
    """
    assert start(training(end=end)).finish().said("sizes") == "{0}"


@pytest.mark.parametrize("handled", [False, True])
def test_one_that_comes_amid_a_long_batch_costs_no_trace(start, handled):
    before = f"""
    from otel_ml.recording import pipeline
    def tabulate(mode, rows, *rest, real=pipeline.tabulate):
        if len(rows) > 50 and threading.current_thread() is threading.main_thread() and not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.5)
        return real(mode, rows, *rest)
    pipeline.tabulate, sent = tabulate, []
    def handler(*_):
        thread = threading.Thread(target=otel_ml.get_collections)  # It needs the recorder's lock.
        thread.start(), thread.join(), os._exit(3)
    if {handled}:
        signal.signal(signal.SIGTERM, handler)
    """
    program = start(training("'run', trace_interval=1000", before=before))
    recorded = program.finish(3 if handled else -signal.SIGTERM).recorded
    assert len(recorded.traced()) > 30 and recorded.run.finished != handled
