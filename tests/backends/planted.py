"""Half an hour of training in a second, by a clock that only the script moves. It ends at END.

Run it with a fault's name, or `healthy`. It has a GPU, as far as NVML and the allocator tell.
"""

import os
import sys
import time

END, FAULT, RANK = float(os.environ["END"]), sys.argv[1], int(os.environ.get("RANK", 0))
clock = [END - 1800]
time.time_ns = time.perf_counter_ns = lambda: int(clock[0] * 1e9)

import numpy as np  # noqa: E402

import otel_ml  # noqa: E402
from otel_ml.recording import active  # noqa: E402
from otel_ml.telemetry.system import Accelerator  # noqa: E402
from tests.telemetry import fake_nvml  # noqa: E402

sys.modules["pynvml"] = fake_nvml
otel_ml.init(quiet=True, save_interval=100, max_series=60)
recorder = active.run.recorder
recorder.accelerators.append(lambda: [Accelerator("cuda:0", "aaaa", {"allocated": 10**9})])


def spend(seconds):
    """Each minute has one export, as by default."""
    before, clock[0] = clock[0], clock[0] + seconds
    if before // 60 != clock[0] // 60:
        with recorder.lock:
            for channel in recorder.pipeline.destinations._channels:
                channel._sent = -1e9
            recorder.tick()


def batches():
    while clock[0] < END - 5:
        while FAULT == "stall" and END - 420 < clock[0] < END - 5:
            spend(1)
        if FAULT == "killed" and clock[0] > END - 420:
            recorder.pipeline.destinations._channels[0].outbox.wait()
            os._exit(0)
        spend(2 if FAULT == "input-bound" else 0.1)
        yield


slow = FAULT.startswith("slow rank")
for _ in otel_ml.steps(batches()):
    late = clock[0] > END - 200
    with otel_ml.phase("forward"):
        spend(3 if FAULT == "slow rank" and RANK else 1 + 0.1 * RANK)
    with otel_ml.phase("backward"):
        spend(4 if slow and bool(RANK) == (FAULT != "slow rank") else 1.5)
    with otel_ml.phase("wait"):
        spend(2.6 if FAULT == "slow rank awaited" and not RANK else 0)
    with otel_ml.phase("optimizer"):
        spend(0.2)
    scalars = {"loss": float("nan") if FAULT == "nan" and late else 1.0, "batch_size": 8, "tokens": 800}
    for name, value in {**scalars, "learning_rate": 0.1}.items():
        otel_ml.save_scalar(name, value)
    for number in range(100 * (FAULT == "dropped" and late)):
        otel_ml.save_scalar(f"made at run time {number}", 1)
    for collection in ("weights", "gradients"):
        otel_ml.save_tensor(f"{collection}/w", np.linspace(-1, 1, 100), collection)
