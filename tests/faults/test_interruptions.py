"""Ctrl-C at any point, forks among busy threads, and an error of our own at every seam."""

import signal

from tests.faults.programs import result_when_off, training

CTRL_C_EVERYWHERE = """
import itertools, os, signal, sys
import numpy as np, otel_ml

otel_ml.init("run", save_interval=2, quiet=True)
OURS, done = os.path.dirname(otel_ml.__file__), []

def train():
    for _ in otel_ml.steps(range(2)):
        with otel_ml.phase("forward"):
            otel_ml.save_scalar("id", float(mark := next(marks)))
            otel_ml.save_tensor("w", np.ones(4), "weights")
        pending.append(mark)
    done.extend(pending)

def trace(frame, event, argument):
    global left
    if not frame.f_code.co_filename.startswith(OURS):
        return None
    left -= 1
    if not left:
        signal.raise_signal(signal.SIGINT)
    return trace

marks, pending, interrupted, lost = itertools.count(), [], 0, 0
train()
for point in itertools.chain(range(1, 400, 3), itertools.count(400, 37)):
    left, pending = point, []
    sys.settrace(trace)
    try:
        train()
        lost += left <= 0
    except KeyboardInterrupt:
        interrupted += 1
    finally:
        sys.settrace(None)
    if left > 0:
        break
pending = []
train()
otel_ml.shutdown()
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
run = otel_ml.open_run("run")
steps = run.step_table().steps.tolist()
print("counts", interrupted, lost, len(set(done) - set(run.scalars("id")[1])), len(steps) - len(set(steps)))
"""


def test_ctrl_c_on_any_of_our_lines_reaches_the_program_and_costs_no_other_step(start):
    program = start(CTRL_C_EVERYWHERE).finish()
    interrupted, swallowed, missing, doubled = map(int, program.said("counts").split())
    assert interrupted > 100 and (missing, doubled) == (0, 0)
    assert swallowed <= program.stderr.count("Exception ignored in")  # Python's own way with `__del__`.


def test_ctrl_c_amid_a_batch_waits_for_its_end(start):
    before = """
    from otel_ml.recording import pipeline
    def tabulate(mode, rows, *rest, real=pipeline.tabulate):
        if len(rows) > 50 and threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGINT)
        return real(mode, rows, *rest)
    pipeline.tabulate = tabulate
    """
    program = start(training(before=before, between="say(step)")).finish(-signal.SIGINT)
    assert program.recorded.numbers("loss") == list(map(int, program.out))
    assert program.notes("failure")[0].data["cause"] == "interrupt" and program.recorded.run.finished


def test_ctrl_c_while_the_exit_waits_for_a_backend_leaves_a_whole_folder(start, receiver):
    receiver.answering.clear()
    before = """
    from otel_ml.telemetry.destinations import Destinations
    close = Destinations.close
    Destinations.close = lambda self: (signal.raise_signal(signal.SIGINT), close(self))
    """
    program = start(training(before=before), OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint).finish()
    assert program.recorded.run.finished and "Traceback" not in program.stderr


def test_forks_while_other_threads_record_and_send(start, receiver):
    after = """
    def serve():
        while not stop:
            with otel_ml.component("serve"), otel_ml.step("predict"):
                time.sleep(0.001)
            otel_ml.get_collections()
    def fork():
        if not (child := os.fork()):
            signal.alarm(100)
            with otel_ml.step("eval"):
                pass
            signal.raise_signal(signal.SIGTERM)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    stop, statuses = [], []
    threads = [threading.Thread(target=serve) for _ in range(2)]
    """
    fault = "if step == 0: [each.start() for each in threads]"
    end = "stop.append(1); say('statuses', set(statuses), len(statuses))"
    code = training(after=after, fault=fault, loading="if step % 50 == 5: fork()", end=end)
    program = start(code, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint, OTEL_BSP_SCHEDULE_DELAY=50).finish()
    assert program.result == result_when_off() and program.said("statuses") == "{-15} 12"
    run = program.recorded.run
    assert [len(run.step_table("train", each).steps) for each in run.workers()] == [600] + [0] * 12
    assert [len(run.step_table("eval", each).steps) for each in run.workers()] == [0] + [1] * 12


SEAMS = """
import logging, os, random, sys, threading, types
import numpy as np, otel_ml

def train():
    random.seed(0)
    weights = np.zeros(4)
    for step in otel_ml.steps(range(4)):
        with otel_ml.phase("forward"), otel_ml.component("part"):
            weights += random.random()
            otel_ml.save_scalar("loss", weights[0])
            otel_ml.save_tensor("w", weights, "weights")
    raise LookupError(weights.tobytes(), random.getstate())

def outcome(folder, arm=lambda: None):
    try:
        with otel_ml.init(folder, collections="weights", quiet=True):
            arm()
            train()
    except LookupError as error:
        return error.args

# A seam is where one of our files is first called by another. The markers are the guards themselves.
GUARDS = ("api.py", "calls.py", "mode_keys.py")
OURS, seams = os.path.dirname(otel_ml.__file__), {}
def find(frame, event, argument):
    if event == "call" and (name := frame.f_code.co_filename).startswith(OURS) and frame.f_back:
        if (caller := frame.f_back.f_code.co_filename).startswith(OURS) and caller != name:
            if not (name.endswith(GUARDS) or caller.endswith(GUARDS[1])):
                seams.setdefault(name, frame.f_code)

expected = outcome("warm")
threading.setprofile(find)
outcome("found", lambda: sys.setprofile(find))
sys.setprofile(None), threading.setprofile(None)

def broken(code):
    def trace(frame, event, argument):
        if frame.f_code is code and frame.f_back.f_code.co_filename.startswith(OURS):
            hit.add(code)
            raise ZeroDivisionError("injected")
    return trace

said, hit = [], set()
logging.getLogger("otel_ml").addFilter(lambda record: said.append(record.getMessage()))
for number, code in enumerate(seams.values()):
    said.clear()
    threading.settrace(broken(code))
    try:
        found = outcome(f"run-{number}", lambda: sys.settrace(broken(code)))
    except ZeroDivisionError:
        found = None
    sys.settrace(None), threading.settrace(None)
    otel_ml.shutdown()
    if found != expected or len(said) > 3:
        print("harmed", code.co_filename, code.co_name, said)
print("seams", len(hit))
"""


def test_an_error_at_any_seam_costs_a_warning_and_never_the_run(start):
    program = start(SEAMS, _OTEL_ML_STRICT=0).finish()
    assert not [line for line in program.out if line.startswith("harmed")]
    assert int(program.said("seams")) > 40 and "Traceback" not in program.stderr


def test_forked_workers_do_not_repeat_a_warning(start):
    end = """
    import multiprocessing
    for epoch in range(3):
        worker = multiprocessing.get_context("fork").Process(target=otel_ml.save_scalar, args=("x", "text"))
        worker.start(), worker.join()
    """
    assert len(start(training(end=end)).finish().warnings) == 1
