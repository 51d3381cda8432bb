"""A case is a small real program, which checks by itself that it has the fault that it was given, or none."""

import json
import random
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cache, partial

import numpy as np

import otel_ml

HALVES = ("tune", "held-out")
ATTEMPTS = 4
TRAINING_SIZE = 1400


class NotAsMeant(Exception):
    """With this seed the fault did not take, or the healthy run was not healthy."""


def require(condition, what):
    if not condition:
        raise NotAsMeant(what)


@dataclass
class Truth:
    """What a finding must say. With no subjects, any will do."""

    subjects: list[str] = field(default_factory=list)  # Regexes.
    step: int | None = None
    worker: str | None = None


def named(*subjects, **rest):
    return Truth([re.escape(each) for each in subjects], **rest)


def in_layers(layers):
    """Any of these layers, or any of their tensors."""
    require(layers, "no layer is affected")
    return Truth([rf"(.*[/_])?{re.escape(each)}([./].*)?" for each in layers])


@dataclass
class Case:
    rule: str | None  # None for a healthy run.
    name: str
    model: str
    program: (
        Callable  # Of a `random.Random`, from which it draws all that varies. A fault's returns its Truth.
    )


def spread(half, table):
    """Each row is a rule, a program, how many runs of it, and the models, which the halves go round apart."""
    for row, (rule, program, runs, models) in enumerate(table):
        models = models.split()
        for run in range(runs):
            model = models[(row + run + HALVES.index(half) * runs) % len(models)]
            yield Case(rule, f"{program.__name__}-{model}-{run}", model, partial(program, model))


def record(case, half, group, root, writes=True):
    """With default settings. Ranks draw alike, so they agree on whether to try again."""
    name = f"{group}-{case.name}"
    folder, started = root / name, time.process_time()
    for attempt in range(ATTEMPTS):
        if group != "ranks":  # Theirs become attempts of one run, of which the newest is read.
            shutil.rmtree(folder, ignore_errors=True)
        try:
            with otel_ml.init(out_dir=folder, run_id=f"{name}-{attempt}", quiet=True):
                truth = case.program(random.Random(f"{half} {name} {attempt}"))
        except NotAsMeant as error:
            outcome = {"left_out": str(error)}
        else:
            outcome = asdict(truth or Truth())
            break
    if writes:
        described = {"rule": case.rule, "model": case.model, "group": group, "attempts": attempt + 1}
        (root / f"{name}.json").write_text(json.dumps(described | outcome))
        seconds, remark = time.process_time() - started, outcome.get("left_out", "")
        print(f"{name:52}{seconds:5.1f} s  {'*' * attempt} {remark}", flush=True)


@cache
def _digits():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return (images / 16).astype(np.float32), labels


def digits(draw, size=TRAINING_SIZE, wrong=0.0):
    """Training and validation sets, with a share of `wrong` labels in the first."""
    images, labels = _digits()
    generator = np.random.default_rng(draw.getrandbits(32))
    order = generator.permutation(len(labels))
    train, held = order[:size], order[TRAINING_SIZE:]
    given = np.where(generator.random(size) < wrong, generator.integers(10, size=size), labels[train])
    return (images[train], given), (images[held], labels[held])


def learnt(losses, by=0.7):
    tenth = max(len(losses) // 10, 1)
    return np.isfinite(losses).all() and np.mean(losses[-tenth:]) < by * np.mean(losses[: max(tenth // 3, 1)])


def require_health(losses, validation):
    require(learnt(losses), "it did not learn")
    require(not len(validation) or validation[-1] < 1.15 * min(validation), "its validation loss rose")


def require_overfit(losses, validation):
    require(learnt(losses, 0.3) and min(validation[-3:]) > 1.4 * min(validation), "it did not overfit")


def require_flat(losses):
    third = len(losses) // 3
    require(np.mean(losses[-third:]) > 0.97 * np.mean(losses[:third]), "the loss fell")
