"""Check otel-ml on a GPU, and measure what it adds to GPT-2 small. With no GPU, do what can be on the CPU."""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks.gpu import checkout


def main(folder):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", default="", help="make the checks whose names hold this")
    parser.add_argument("--cpu", action="store_true", help="simulate a device even if there is a GPU")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step of GPT-2")
    parser.add_argument("--steps", type=int, help="timed in each run: 400 on a GPU, and 10 without")
    parser.add_argument("--rounds", type=int, help="of three timed runs: 3 on a GPU, and 1 without")
    options = parser.parse_args()
    notes = checkout.use(folder)

    import torch

    from benchmarks.gpu import checks, machines, overhead
    from otel_ml.tensors import kernel_name

    named = {name: check for name, check in (checks.ALL | overhead.ALL).items() if options.only in name}
    if not named:
        parser.error(f"no check's name holds {options.only!r}")
    machine = machines.Gpu() if torch.cuda.is_available() and not options.cpu else machines.Simulation()
    print(f"{machine.name}\ntorch {torch.__version__}, host kernel {kernel_name()}", *notes, "", sep="\n")
    bench, failed = checks.Bench(machine, options, folder), []
    with machine.in_use():
        for name, check in named.items():
            try:
                verdict, found = "ok" if machine.real else "simulated", check(bench)
            except checks.Unchecked as reason:
                verdict, found = "NOT MADE", reason
            except Exception as error:
                traceback.print_exc()
                verdict, found = "FAILED", f"{type(error).__name__}: {error}"
                failed.append(name)
            print(f"{verdict:10}{name}: {found}", flush=True)
    if not machine.real:
        print("\nNo check was made on a GPU. A simulation cannot show:")
        print(*(f"  {each}" for each in machine.cannot_show), sep="\n")
    return bool(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="otel-ml-gpu-") as temporary:
        sys.exit(main(Path(temporary)))
