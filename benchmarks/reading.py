"""Open and read stored runs, beside real smdebug: `python benchmarks/reading.py`.

Times are process CPU time with imports left out, in fresh processes that take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from otel_ml.collections import modes
from otel_ml.store.writer import RunWriter

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-ml"
SMDEBUG = CACHE / "smdebug" / "bin" / "python"
TENSORS = 20

IMPORTS = {
    "otel-ml": "from otel_ml import FileReader, create_trial",
    "smdebug": "from smdebug.trials import create_trial; from smdebug.core.reader import FileReader",
}
EVERY_VALUE = """
trial = create_trial(".")
tensors = [trial.tensor(name) for name in trial.tensor_names()]
result = sum(tensor.value(step).size for tensor in tensors for step in tensor.steps())
"""
EVERY_FILE = """
files = glob.glob("events/*/*.tfevents")
result = sum(record[2].size for file in files for record in FileReader(file).read_tensors())
"""
ONE_VALUE = 'result = create_trial(".").tensor("layer7.weight").value(2500).size'
# On Linux, ru_maxrss starts from the parent's, and VmHWM does not.
PROGRAM = """
import glob, json, os, re, resource, time
{imports}
began = time.process_time()
{work}
seconds = time.process_time() - began
if os.path.exists("/proc/self/status"):
    peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
else:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([seconds, peak / 1e6, result]))
"""


def write_run(folder, records):
    values = np.random.default_rng(0).standard_normal((TENSORS, 16, 16), np.float32)
    tensors = {f"layer{number}.weight": value for number, value in enumerate(values)}
    writer = RunWriter(folder, run_id="benchmark", launch="benchmark")
    for step in range(records // TENSORS):
        writer.write_step(modes.TRAIN, step, step, step, tensors=tensors)
    writer.close()
    return folder


def measure(reader, work, folder):
    """CPU seconds, peak megabytes, and how many numbers were read."""
    python = SMDEBUG if reader == "smdebug" else sys.executable
    quiet = {"SMDEBUG_LOG_LEVEL": "off", "SMDEBUG_TRAINING_END_DELAY_REFRESH": "0"}
    environment = os.environ | quiet | {"AWS_EC2_METADATA_DISABLED": "true", "OPENBLAS_NUM_THREADS": "1"}
    command = [python, "-c", PROGRAM.format(imports=IMPORTS[reader], work=work)]
    return json.loads(subprocess.check_output(command, cwd=folder, env=environment))


def compare(work, folder, repeats):
    """Our median seconds and smdebug's, taken in turns."""
    rounds = [[measure(reader, work, folder) for reader in IMPORTS] for _ in range(repeats)]
    assert all(ours[2] == theirs[2] for ours, theirs in rounds), "the readers disagree"
    return [statistics.median(result[0] for result in results) for results in zip(*rounds, strict=True)]


def report(work, figures, target, met):
    print(f"{work:<34} {figures:<44} {target:<15} {'ok' if met else 'MISSED'}", flush=True)


def run(root, repeats):
    tenth, base, large = (write_run(root / str(records), records) for records in (10_000, 20_000, 100_000))
    for work, code in (
        ("20,000 records, open and read", EVERY_VALUE),
        ("the same by FileReader", EVERY_FILE),
    ):
        ours, theirs = compare(code, base, repeats)
        figures = f"{ours:.2f} s, smdebug {theirs:.2f} s: {theirs / ours:.1f}x"
        report(work, figures, "5x faster", theirs >= 5 * ours)

    ours, theirs = (measure(reader, ONE_VALUE, large) for reader in IMPORTS)
    figures = f"{ours[1]:.0f} MB, {ours[0]:.2f} s; smdebug {theirs[1]:.0f} MB, {theirs[0]:.2f} s"
    report("one value of 100,000 records", figures, "under 200 MB", ours[1] < 200)

    # Equal work on both sides, or the shorter run would be mostly noise.
    turns = [tenth] * 5 + [large] + [tenth] * 5
    times = [(folder, measure("otel-ml", EVERY_VALUE, folder)[0]) for folder in turns * repeats]
    small, big = (statistics.mean(t for folder, t in times if folder is size) for size in (tenth, large))
    figures = f"{small:.2f} s, then {big:.2f} s: {big / small:.1f}x"
    report("10,000 records, then 100,000", figures, "10x at most", big <= 10 * small)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    if not SMDEBUG.exists():
        parser.error(f"{SMDEBUG} is missing: run `make tools`")
    with tempfile.TemporaryDirectory() as root:
        run(Path(root), repeats)


if __name__ == "__main__":
    main()
