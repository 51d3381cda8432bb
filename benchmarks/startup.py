"""The CPU that otel-ml takes at Python's start, at the first step and at exit, in fresh processes.

Exits with 1 if a target is missed: off, under 1 ms; on, under the import of the SDK's tracing alone.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile

# Each stage is a title, or None if it only prepares, and its code. They run in turn in one process.
RUNNER = """
import os, site, sys, time
seconds = {}
for title, code in %r:
    code = compile(code, "<stage>", "exec")
    start = time.process_time()
    exec(code)
    seconds[title] = time.process_time() - start
import json
print(json.dumps(seconds))
"""
# What Python did at its start, once more. A virtual environment reads the file twice.
READ_PTH = "for _ in 1, 2: site.addpackage(site.getsitepackages()[0], 'otel_ml_startup.pth', set())"
SWITCH_ON = f"os.environ['OTEL_ML_ENABLED'] = 'true'\n{READ_PTH}\nassert 'otel_ml' in sys.modules"
EXIT = "sys.modules['otel_ml'].shutdown()"
CHECK = "assert len(sys.modules['otel_ml'].open_run(os.environ['OTEL_ML_OUT_DIR']).scalars('loss')[0]) == %d"
MODEL = """
import gc, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def step():
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
step()
gc.collect()  # Or the one that the imports leave nearly due is charged to a later stage.
"""
OFF, ON, SDK = (
    "Off",
    "On, before anything is recorded",
    "Peer: import the SDK's tracing",
)
PLAIN = (
    [(OFF, READ_PTH), ("Off: `import otel_ml`", "import otel_ml")],
    [(SDK, "import opentelemetry.sdk.trace")],
    [(ON, SWITCH_ON), ("Its exit, with nothing recorded", EXIT)],
    [
        (None, f"{SWITCH_ON}\nimport numpy, otel_ml"),
        ("By hand: the first step", "with otel_ml.step(): otel_ml.save_scalar('loss', 1.0)"),
        ("By hand: the exit after it", EXIT),
        (None, CHECK % 1),
    ],
)
PYTORCH = [
    (None, MODEL),
    ("PyTorch: on, and its patches", SWITCH_ON),
    ("PyTorch: the first three steps", "step(), step(), step()"),
    ("PyTorch: the exit after them", EXIT),
    (None, CHECK % 3),
]


def run(stages):
    """Milliseconds, by title."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    with tempfile.TemporaryDirectory() as folder:
        own |= {"OTEL_ML_OUT_DIR": folder, "PYTHONDONTWRITEBYTECODE": "", "OMP_NUM_THREADS": "1"}
        done = subprocess.run([sys.executable, "-c", RUNNER % (stages,)], env=own, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    seconds = json.loads(done.stdout)
    return {title: 1e3 * seconds[title] for title, _ in stages if title}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--pytorch-rounds", type=int, default=5)
    options = parser.parse_args()
    samples = {}
    for stages in [*PLAIN] * options.rounds + [PYTORCH] * options.pytorch_rounds:
        for title, ms in run(stages).items():
            samples.setdefault(title, []).append(ms)
    medians = {title: statistics.median(each) for title, each in samples.items()}
    targets = {OFF: 1, ON: medians[SDK]}
    print(f"{'ms of CPU':36}{'median':>8}{'least':>8}{'target':>8}")
    for title, ms in medians.items():
        target = f"{targets[title]:8.2f}{' missed' * (ms >= targets[title])}" if title in targets else ""
        print(f"{title:36}{ms:8.2f}{min(samples[title]):8.2f}{target}")
    sys.exit(any(medians[title] >= target for title, target in targets.items()))


if __name__ == "__main__":
    main()
