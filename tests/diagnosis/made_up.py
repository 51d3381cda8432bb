"""Runs with exactly the numbers that a test needs, written by the real writer."""

from dataclasses import dataclass, field

import numpy as np

import otel_ml
from otel_ml.collections import as_mode
from otel_ml.diagnosis.checking import check
from otel_ml.settings import resolve
from otel_ml.store.notes import Note
from otel_ml.store.table import StepBlock
from otel_ml.store.writer import RunWriter
from otel_ml.tensors import summarize

EPOCH = 1_800_000_000 * 10**9
LOOKS = (0, 2, 10, 100, 200)


def noise(steps, size, seed=0):
    return np.random.default_rng(seed).normal(0, size, steps)


def falling(steps=300):
    return (0.2 + 2 * np.exp(-np.arange(steps) / 40)) * np.exp(noise(steps, 0.1))


@dataclass
class Worker:
    """Times are in milliseconds. `evaluations` has a loss by the train step that it follows."""

    loss: np.ndarray = field(default_factory=falling)
    phases: dict = field(default_factory=lambda: {"data": 1, "forward": 3, "backward": 6})
    scalars: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)  # By step, then name.
    notes: list = field(default_factory=list)  # Each a kind, a step, data, and any other step that it claims.
    evaluations: dict = field(default_factory=dict)
    skipped: tuple = ()
    first: int = 0

    def write(self, writer, cuts=()):
        count = len(self.loss)
        steps = self.first + np.arange(count)
        phases = {n: (np.broadcast_to(t, count) * 1e6).astype(np.int64) for n, t in self.phases.items()}
        durations = sum(phases.values())
        starts = EPOCH + np.cumsum(durations) - durations
        after = np.array(sorted(self.evaluations), np.int64)
        global_steps = steps + after.searchsorted(steps)
        flags = 2 * np.isin(steps, self.skipped).astype("u1")
        scalars = {n: np.broadcast_to(v, count) * 1.0 for n, v in {"loss": self.loss, **self.scalars}.items()}
        for rows in np.split(np.arange(count), sorted({cut for cut in cuts if 0 < cut < count})):
            # Evaluation comes first here, as it does when a program begins with it.
            if len(rounds := np.flatnonzero(np.isin(after, steps[rows]))):
                losses = np.array([self.evaluations[step] for step in after[rounds]])
                at, ones = after[rounds] + rounds + 1, np.ones(len(rounds), np.int64)
                columns = rounds, at, starts[after[rounds]], ones, (0 * ones).astype("u1")
                writer.append_steps(StepBlock(as_mode("eval"), *columns, {}, {"loss": (rounds, losses)}))
            columns = (each[rows] for each in (steps, global_steps, starts, durations, flags))
            spent = {name: column[rows] for name, column in phases.items()}
            series = {name: (steps[rows], values[rows]) for name, values in scalars.items()}
            writer.append_steps(StepBlock(as_mode("train"), *columns, spent, series))
        for step, tensors in sorted(self.tensors.items()):
            summaries = {name: summarize(np.asarray(value, float)) for name, value in tensors.items()}
            writer.write_step(as_mode("train"), step, step, EPOCH, summaries=summaries)
        for kind, step, data, *claimed in sorted(self.notes, key=lambda note: note[1]):
            time = int(starts[min(step, count - 1)])
            writer.append_notes([Note(kind, "train", (*claimed, step)[0], time, data)])


def write(folder, *workers, cuts=()):
    for rank, worker in enumerate(workers):
        writer = RunWriter(
            folder, run_id="made-up", launch="one", worker=f"worker_{rank}", num_workers=len(workers)
        )
        worker.write(writer, cuts)
        writer.close()
    return folder


def diagnose(folder, *workers, cuts=(), **settings):
    diagnosis = check(otel_ml.open_run(write(folder, *workers, cuts=cuts)), settings=resolve(settings, {}))
    assert "custom_rules" in settings or not diagnosis.failed
    return diagnosis


def layers(gradients, moving=lambda name, step: True, looks=LOOKS):
    """`gradients` gives each parameter's typical size at a step."""
    values = noise(50, 1)
    return {
        step: {
            **{name: 0.1 * values * (1 + 0.01 * step * moving(name, step)) for name in gradients(step)},
            **{f"gradient/{name}": size * values for name, size in gradients(step).items()},
        }
        for step in looks
    }


def sound(step):
    return {"a.weight": 0.01, "a.bias": 0.01, "b.weight": 0.02}


def units(share, kind="dead", rows=64, looks=LOOKS, width=64):
    activation = "relu" if kind == "dead" else "tanh"
    module = {"activation": activation, "units": width, "rows": rows}
    return [("units", step, {"modules": {"act": {**module, kind: share(step)}}}) for step in looks]


def updates(ratios, looks=LOOKS):
    return [("updates", step, {"ratios": ratios(step)}) for step in looks]


def memory(megabytes):
    return [("memory", step, {"resident": 1e6 * (500 + megabytes(step))}) for step in range(0, 300, 10)]


def changed(values, where, to):
    values = np.array(values, float)
    values[where] = to
    return values
