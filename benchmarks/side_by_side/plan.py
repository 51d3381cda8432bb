"""Which tools are measured on which programs, and for how long."""

from typing import NamedTuple


class Program(NamedTuple):
    title: str
    step: float  # Seconds, roughly. It only sets the number of steps.
    parameters: int  # Tensors.


class Row(NamedTuple):
    title: str
    records: str
    pairs: tuple[int, int, int]  # For each program.
    seconds: tuple[float, float, float]  # Of bare steps, on each side of a pair.
    kind: str = "peer"
    targets: tuple[float | None, ...] = (None, None, None)  # Percent.


class Cell(NamedTuple):
    pairs: int
    seconds: float
    target: float | None


PROGRAMS = {
    "small": Program("MLP", 0.0006, 6),
    "medium": Program("MLP", 0.005, 6),
    "transformer": Program("Transformer", 0.05, 51),
}

# A cost of 1% takes many long pairs to resolve, and one of 50% hardly any.
_FEW, _FIVE, _BRIEF, _LONG = (2, 2, 3), (5, 5, 5), (1, 1, 5), (10, 10, 10)
_ALL, _BUDGETED = "Phases, loss, histograms", "Phases, loss, histograms by its budget"
ROWS = {
    "folder": Row("otel-ml, to a folder", _BUDGETED, _FIVE, _LONG, "ours", (5, 1, 0.5)),
    "collector": Row("otel-ml, to a Collector", _BUDGETED, (2, 2, 5), _LONG, "ours", (None, None, 0.5)),
    "interval": Row("otel-ml, `save_interval=100`", _ALL, (2, 2, 2), (5, 5, 10), "ours"),
    "spans": Row("OpenTelemetry by hand", _ALL, _FEW, _BRIEF),
    "torchtel": Row("torchtel", "Phases", _FEW, _BRIEF),
    "traceml": Row("TraceML", "Phases", _FEW, _BRIEF),
    "tensorboard": Row("TensorBoard", _ALL, _FEW, _BRIEF),
    "wandb": Row("W&B, offline", _ALL, _FEW, _BRIEF),
    "mlflow": Row("MLflow, on SQLite", "Phases, loss", (2, 2, 2), (0.2, 0.5, 5)),
    "smdebug": Row("smdebug", "Loss, histograms", (2, 2, 2), _BRIEF),
    "nothing": Row("Control: the same program", "", (3, 5, 5), (3, 10, 10), "control"),
    "planted": Row("Control: 1% planted", "", (3, 5, 5), (3, 10, 10), "control"),
}


def cell(row, program):
    column, row = list(PROGRAMS).index(program), ROWS[row]
    return Cell(row.pairs[column], row.seconds[column], row.targets[column])


def steps_in(seconds, program):
    """Whole hundreds, so that each tool makes its due share of histograms."""
    return 100 * max(1, round(seconds / PROGRAMS[program].step / 100))
