"""One pair: a program against itself under a tool, and the check that the tool recorded it."""

import tempfile
from functools import partial
from pathlib import Path

from collector import collector_cpu, servers
from paired import outputs_of
from peers import HISTOGRAM_INTERVAL, PHASES, WARM_UP

import otel_ml
from side_by_side.environments import python_of
from side_by_side.plan import PROGRAMS, ROWS

TRAINING = Path(__file__).parents[1] / "training.py"
ON = {"OTEL_ML_ENABLED": "true", "OTEL_ML_QUIET": "true"}


def measure(row, program, steps, swap):
    """The percent `added`, the bare `step` in seconds, and what else the row has to tell."""
    with tempfile.TemporaryDirectory() as folder:
        pair = partial(compare, program, steps, swap)
        if row == "collector":
            return to_collector(pair, program, steps)
        if ROWS[row].kind == "ours":
            return to_folder(pair, program, steps, folder, row == "interval")
        if ROWS[row].kind == "control":
            return pair([row])
        # The program checks what the peer recorded, which only the peer's environment can read.
        return pair([row, folder], python=python_of("smdebug" if row == "smdebug" else "all"))


def compare(program, steps, swap, tool=(), variables=None, **options):
    bare = [TRAINING, program, steps]
    outputs = outputs_of((bare, {}), ([*bare, *tool], variables or {}), swap, **options)
    (_, seconds), (own, with_tool) = (map(float, words[-2:]) for words in outputs)
    result = {"added": 100 * (with_tool / seconds - 1), "step": seconds / steps}
    return result | {"own": 100 * own / seconds} if own else result


def to_folder(pair, program, steps, folder, at_interval):
    interval = {"OTEL_ML_SAVE_INTERVAL": str(HISTOGRAM_INTERVAL)} if at_interval else {}
    result = pair(variables=ON | interval | {"OTEL_ML_OUT_DIR": folder})
    run, total = otel_ml.open_run(folder), WARM_UP + steps
    assert len(run.scalars("loss")[0]) == total
    assert set(run.step_table().phases) == {*PHASES, "other"}
    doubling = {0, 2, 10, *(100 << n for n in range(total.bit_length()) if 100 << n < total)}
    promised = set(range(0, total, HISTOGRAM_INTERVAL)) if at_interval else doubling
    for collections in (["gradients"], ["weights", "biases"]):
        names = {name for each in collections for name in run.tensor_names(collection=each)}
        assert len(names) == PROGRAMS[program].parameters
        assert all(promised <= set(run.tensor(name).steps()) for name in names)
    return result | {"summarised": len(run.tensor(min(names)).steps())}


def to_collector(pair, program, steps):
    with servers.stack() as stack:
        before, value = collector_cpu(stack), stack.prometheus.value
        result = pair(variables=ON | {"OTEL_EXPORTER_OTLP_ENDPOINT": stack.http})
        servers.eventually(lambda: value("sum(ml_step_duration_seconds_count)") == WARM_UP + steps)
        seconds = collector_cpu(stack) - before
        servers.eventually(lambda: value("count(ml_tensor_gradients)") == PROGRAMS[program].parameters)
        servers.eventually(lambda: value("count(ml_loss)"))
    return result | {"collector": 100 * seconds / (result["step"] * steps)}
