"""Record a sample run, and note all that the public reader says of it.

`python -m tests.promises.freeze` does so once for each format version. What it wrote is never changed.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import otel_ml
from otel_ml.store import layout

HERE = Path(__file__).parent
RUN_ID = "sample"


def record(folder, *, killed):
    """Attempt 1 has two ranks, attempt 2 ends in an exception, and attempt 3 is `killed` as it hangs."""
    with tempfile.TemporaryDirectory() as scripts:

        def start(script, *arguments, **variables):
            shutil.copy(HERE / script, scripts)
            variables |= {"OTEL_ML_OUT_DIR": str(folder), "OTEL_ML_RUN_ID": RUN_ID, "OTEL_ML_QUIET": "true"}
            command = [sys.executable, script, *arguments]
            return subprocess.Popen(command, cwd=scripts, env=os.environ | variables, stderr=subprocess.PIPE)

        def finish(process, status):
            errors = process.communicate(timeout=300)[1].decode()
            assert process.returncode == status, errors

        for rank in "01":
            finish(start("by_hand.py", RANK=rank, WORLD_SIZE="2"), 0)
        finish(start("unchanged.py", OTEL_ML_ENABLED="true"), 1)
        if killed:
            process = start("unchanged.py", "hang", OTEL_ML_ENABLED="true", OTEL_ML_STALL_TIMEOUT="1")
            while process.poll() is None and not _has_stalled(folder):
                time.sleep(1)
            time.sleep(10)  # For the timer, which files the steps that the loop still holds.
            process.kill()
            process.communicate()


def _has_stalled(folder):
    return 3 in otel_ml.open_run(folder).attempts() and any(otel_ml.open_run(folder, 3).notes("stall"))


def contents(folder):
    """By attempt, as JSON can hold it."""
    attempts = otel_ml.open_run(folder).attempts()
    found = {str(number): _of_attempt(otel_ml.open_run(folder, number)) for number in attempts}
    return json.loads(json.dumps(found, default=_plain))


def _of_attempt(run):
    return {
        "run_id": run.run_id,
        "finished": run.finished,
        "hyperparameters": run.hyperparameters,
        "collections": {name: run.tensor_names(collection=name) for name in run.collections()},
        "workers": {worker: _of_worker(run, worker) for worker in run.workers()},
        "damaged": run.damaged_files(),
    }


def _of_worker(run, worker):
    return {
        "modes": {mode.name: _of_mode(run, mode, worker) for mode in run.modes()},
        "notes": [note._asdict() for note in run.notes(worker=worker)],
        "spans": [_digest(json.dumps(each, sort_keys=True).encode()) for each in run.otlp("spans", worker)],
        "metrics": [
            _digest(json.dumps(each, sort_keys=True).encode()) for each in run.otlp("metrics", worker)
        ],
    }


def _of_mode(run, mode, worker):
    table = run.step_table(mode, worker)
    names = sorted({*run.tensor_names(mode=mode), *run.summary_names(mode=mode)})
    return {
        **{
            key: getattr(table, key)
            for key in ("steps", "global_steps", "starts", "durations", "flags", "phases")
        },
        "scalars": {name: run.scalars(name, mode, worker) for name in run.scalar_names(mode)},
        "tensors": {name: _of_tensor(run.tensor(name), mode, worker) for name in names},
    }


def _of_tensor(tensor, mode, worker):
    found = {"values": {}, "reductions": {}, "summaries": {}}
    for step in (each for each in tensor.steps(mode) if worker in tensor.workers(each, mode)):
        reductions = tensor.reduction_values(step, mode, worker)
        found["reductions"][step] = {
            "abs_" * absolute + name: value for (name, absolute), value in reductions.items()
        }
        try:
            value = tensor.value(step, mode, worker)
        except otel_ml.TensorUnavailableForStep:
            continue
        found["values"][step] = {"dtype": value.dtype.name, "items": value}
    for step in tensor.summary_steps(mode, worker):
        found["summaries"][step] = tensor.summary(step, mode, worker)._asdict()
    return found


def _plain(value):
    return np.asarray(value).tolist()


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def checksums(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): _digest(path.read_bytes()) for path in files}


def printed(*arguments):
    command = [sys.executable, "-m", "otel_ml", *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode in (0, 1) and not result.stderr, result.stderr
    return json.loads(result.stdout)


def shown(folder):
    return {str(n): printed("show", folder, "--attempt", n) for n in otel_ml.open_run(folder).attempts()}


if __name__ == "__main__":
    target = HERE / f"format-{layout.VERSION}"
    if target.exists():
        sys.exit(f"{target.name} is frozen already. Only a new format version gets a new sample.")
    record(run := target / "run", killed=True)
    for name, read in {"checksums": checksums, "contents": contents, "shown": shown}.items():
        (target / f"{name}.json").write_text(
            json.dumps(read(run), separators=(",", ":")) + "\n", encoding="utf-8"
        )
