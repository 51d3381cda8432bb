"""Real processes for the faults to happen to."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import threading
import time

import otel_ml
from tests.recorded import ROOT, Recorded

STEPS = 600

# `fault` runs inside the forward phase of every step, `loading` in the loader, and `between` in no phase.
TRAINING = """
import hashlib, os, random, signal, sys, threading, time
import numpy as np
import otel_ml

def say(*words):
    print(*words, flush=True)

def pause(word):
    say(word)
    sys.stdin.readline()

{before}
if not os.environ.get("OFF"):
    otel_ml.init({settings})
{after}

def load():
    for step in range({steps}):
{loading}
        yield step, np.random.standard_normal(8) + random.random()

def train():
    random.seed(0), np.random.seed(0)
    weights = np.zeros(8)
    for step, batch in otel_ml.steps(load()):
        with otel_ml.phase("forward"):
            error = weights - batch
            otel_ml.save_scalar("loss", float(error @ error))
{fault}
        with otel_ml.phase("optimizer"):
            weights -= 0.1 * error
            otel_ml.save_tensor("weights", weights, "weights")
{between}
    state = weights.tobytes(), random.getstate(), np.random.get_state()[1].tobytes(), np.random.random()
    say("result", hashlib.sha256(repr(state).encode()).hexdigest())

train()
{end}
"""
_DEPTHS = {"before": 0, "after": 0, "loading": 8, "fault": 12, "between": 8, "end": 0}


def training(settings="'run'", steps=STEPS, **parts):
    code = {key: textwrap.indent(textwrap.dedent(parts.pop(key, "")), " " * n) for key, n in _DEPTHS.items()}
    assert not parts
    return TRAINING.format(settings=settings, steps=steps, **code)


@functools.cache
def result_when_off():
    with tempfile.TemporaryDirectory() as folder, Program(folder, training(), OFF=1) as program:
        return program.finish().result


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.03)
    return found


class Program:
    """Its output goes to pipes, since some faults are of the disk."""

    def __init__(self, folder, code, command=("script.py",), **variables):
        self.folder = os.path.join(folder, "run")
        with open(os.path.join(folder, "script.py"), "w") as script:
            script.write(textwrap.dedent(code))
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in variables.items()}}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(
            [sys.executable, *command],
            cwd=folder,
            env=environment,
            text=True,
            start_new_session=True,
            **pipes,
        )
        self.out, self._errors = [], []
        self._readers = [
            threading.Thread(
                target=lambda s=stream, into=into: [into.append(x.rstrip("\n")) for x in s], daemon=True
            )
            for stream, into in ((self.process.stdout, self.out), (self.process.stderr, self._errors))
        ]
        for reader in self._readers:
            reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process.poll() is None:
            os.killpg(self.process.pid, 9)
        self.process.wait()
        for reader in self._readers:
            reader.join(10)
        for pipe in (self.process.stdin, self.process.stdout, self.process.stderr):
            pipe.close()

    def until(self, word):
        eventually(lambda: word in self.out or not self._readers[0].is_alive())
        assert word in self.out, self.stderr
        return self

    def go_on(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def signal(self, number):
        self.process.send_signal(number)
        return self

    def finish(self, status=0):
        self.process.wait(120)
        for reader in self._readers:
            reader.join(60)
        assert self.process.returncode == status, (self.process.returncode, self.stderr)
        return self

    @property
    def stderr(self):
        return "\n".join(self._errors)

    @property
    def summary(self):
        """At exit, without its line breaks."""
        return " ".join(self.stderr[self.stderr.rfind("otel-ml: ") :].split())

    @property
    def warnings(self):
        lines = [line for line in self._errors if line.startswith("otel-ml: ")]
        return lines[:-1] if "\n  steps  " in self.stderr else lines

    @property
    def result(self):
        return self.said("result")

    def said(self, word):
        (line,) = [line for line in self.out if line.startswith(f"{word} ")]
        return line.removeprefix(f"{word} ")

    @property
    def recorded(self):
        return Recorded(self.folder)

    def notes(self, kind, worker=None):
        if not os.path.exists(os.path.join(self.folder, "otel", "workers")):
            return []
        return list(otel_ml.open_run(self.folder).notes(kind, worker))


def shown(folder, capsys, *options):
    from otel_ml.cli import main

    capsys.readouterr()
    assert main(["show", str(folder), *options]) == 0
    out = capsys.readouterr().out
    return json.loads(out) if options else " ".join(out.split())
