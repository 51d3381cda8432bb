"""Resolve a small CPU overhead on a noisy machine.

Timing one run after another cannot resolve 1%. Here the programs run at once, pinned to one core, so that
whatever slows the machine slows them alike, and their process CPU times are compared. Background threads
and damage to the caches therefore count. A program prints `ready` after its warm-up, waits for a line on
stdin, works, and prints last the CPU seconds that the work took.
"""

import os
import random
import select
import signal
import subprocess
import sys
import time

# Without these, two copies of one program differ by up to 5%.
STEADY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
    "MALLOC_TOP_PAD_": str(2**26),
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # Or a late import would be compiled anew in every run.
}


def keep_out_of_step(pair):
    """Hold each back for a moment in turn, until one has finished.

    Left alone, they can fall into step, and then use equal CPU even if one has 1% more to do.
    """
    while True:
        pause = random.uniform(0, 0.05)
        for process in pair:
            if select.select([each.stdout for each in pair], [], [], 0.2)[0]:
                return
            process.send_signal(signal.SIGSTOP)
            try:
                time.sleep(pause)
            finally:
                process.send_signal(signal.SIGCONT)


def outputs_of(base, other, swap, python=sys.executable):
    """The words that each printed after `ready`. Each is a script's arguments and its extra variables."""
    core = max(os.sched_getaffinity(0))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    pair = [
        subprocess.Popen([python, *map(str, arguments)], env=os.environ | STEADY | variables, **pipes)
        for arguments, variables in (base, other)
    ]
    for process in pair:
        if process.stdout.readline().strip() != "ready":
            for each in pair:
                each.kill()
            raise SystemExit(f"{process.args} did not print 'ready'")
        for thread in os.listdir(f"/proc/{process.pid}/task"):
            os.sched_setaffinity(int(thread), {core})
    for process in reversed(pair) if swap else pair:
        print(file=process.stdin, flush=True)
    keep_out_of_step(pair)
    outputs = [process.communicate()[0].split() for process in pair]
    for process in pair:
        if process.returncode:
            raise SystemExit(f"{process.args} ended with status {process.returncode}")
    return outputs


def added_percent(base, other, swap):
    """The CPU that `other` adds, and the seconds of `base`."""
    base_seconds, other_seconds = (float(words[-1]) for words in outputs_of(base, other, swap))
    return 100 * (other_seconds / base_seconds - 1), base_seconds
