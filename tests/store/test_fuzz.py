"""Whatever the bytes, a reader answers or raises one of its own errors. FUZZ_ROUNDS sets the effort."""

import contextlib
import json
import os
import random
import shutil

import numpy as np
import pytest

from otel_ml import FileReader, open_run
from otel_ml.collections import modes
from otel_ml.store import errors, event_parser, events, frames, tfrecord
from tests.smdebug_oracle import DATA
from tests.store.samples import snapshot, weights, write_run
from tests.store.test_table import frame_of

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    2**70,
    float("nan"),
    "",
    "(",
    "TRAIN",
    "\ud800",
    [],
    [[]],
    [0, 2**62],
    {},
]


def mutate(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, other = chance.randint(0, len(data)), chance.randint(0, len(data))
        news = [chance.randbytes(1), b"\0", b"\xff" * chance.randint(1, 9), data[other : other + 20], b""]
        new = chance.choice(news)
        data[at : at + chance.choice([len(new), len(new), len(new), 0, 1, 30])] = new
    return bytes(data)


def mutate_json(chance, value):
    if not value or not isinstance(value, dict | list) or chance.random() < 0.15:
        return chance.choice(ODD_VALUES)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_json(chance, value[key])
    return value


def mutate_file(chance, name, data):
    """Most changes keep the checksums and the JSON valid, so that they reach what lies behind those."""
    if chance.random() < 0.3:
        return mutate(chance, data)
    if name.endswith(".json"):
        return json.dumps(mutate_json(chance, json.loads(data))).encode()
    if name.endswith(".bin"):
        end = 20 + int.from_bytes(data[8:12], "little")
        kind, mode, description, content, _ = frame_of(data[:end])
        if chance.random() < 0.4:
            description = json.dumps(mutate_json(chance, json.loads(description))).encode()
        else:
            content = mutate(chance, content)
        return frames.encode(kind, mode, description, content) + data[end:]
    return mutate(chance, data)


def ask_everything(root):
    run = open_run(root)
    _ = run.hyperparameters, run.num_workers, run.collections(), list(run.otlp("spans")), run.scalar_names()
    for mode in [*run.modes(), modes.GLOBAL]:
        _ = run.step_table(mode), run.scalars("loss", mode), run.mode_modestep(1), run.global_step(mode, 1)
    for tensor in map(run.tensor, {*run.tensor_names(), *run.summary_names()}):
        for step in {*tensor.steps(), *tensor.summary_steps()}:
            for ask in (tensor.value, tensor.shape, tensor.summary, tensor.reduction_values):
                with contextlib.suppress(errors.TensorUnavailableForStep, errors.ShapeUnavailableForStep):
                    ask(step)
    for path in root.glob("events/*/*"):
        list(FileReader(path).read_tensors())


@pytest.mark.parametrize("source", ["ours", "torch_raw_and_shape", "writer_dtypes"])
def test_any_change_to_any_file(tmp_path, source):
    root = tmp_path / "run"
    write_run(root) if source == "ours" else shutil.copytree(DATA / "runs" / source, root)
    files = sorted(
        (name, data) for name, data in snapshot(root).items() if len(data) > 10 and "joined" not in name
    )
    for seed in range(ROUNDS * (3 if source == "ours" else 1)):
        chance = random.Random(seed)
        name, data = chance.choice(files)
        (root / name).write_bytes(mutate_file(chance, name, data))
        with contextlib.suppress(errors.UnsupportedVersion):
            ask_everything(root)
        (root / name).write_bytes(data)


@pytest.mark.parametrize(
    "array", [weights(0), np.array(["a", "bc"]), np.array(True)], ids=["2d", "text", "0d"]
)
def test_any_change_to_a_record(array):
    payload = b"".join(events.encode_tensor("name", array, events.stamp(modes.EVAL, 5, 300, 0)))[12:-4]
    outcomes = set()
    for seed in range(ROUNDS * 20):
        record = tfrecord.frame(mutate(random.Random(seed), payload))
        try:
            outcomes.add(len(event_parser.parse(record)))
        except errors.DamagedData:
            outcomes.add("refused")
    assert outcomes >= {0, 1, "refused"}
