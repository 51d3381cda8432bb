"""What the markers cost while no profiler runs: the questions that a step and a phase ask."""

import importlib
import tempfile
import timeit

import otel_ml
from otel_ml.recording import active

ASKED_OF_A_STEP = "profiling.alert(); step.marker is None"
ASKED_OF_A_PHASE = (
    "profiler._is_profiler_enabled or profiling.asked_for"  # Of one that PyTorch's adapter sees.
)


def microseconds(statement, names):
    def best(code):
        return min(timeit.repeat(code, number=100_000, repeat=30, globals=names)) * 10

    return best(statement) - best("pass")


def main():
    with tempfile.TemporaryDirectory() as folder, otel_ml.init(folder, quiet=True), otel_ml.step():
        names = {"profiling": active.run.profiling, "step": active.step.get()}
        for framework in ("tensorflow", "torch"):
            importlib.import_module(framework)
            loaded = list(active.run.profiling.profilers)
            print(f"{'a step, with ' + ', '.join(loaded):40}{microseconds(ASKED_OF_A_STEP, names):6.3f} µs")
        names["profiler"] = importlib.import_module("torch.autograd.profiler")
        print(
            f"{'a phase that PyTorch reports':40}{microseconds(ASKED_OF_A_PHASE, names):6.3f} µs (target 0.2)"
        )


if __name__ == "__main__":
    main()
