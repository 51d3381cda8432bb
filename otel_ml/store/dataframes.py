"""A run's steps, scalars and summaries as pandas tables, with a row for each worker's step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from otel_ml.collections import ModeKeys
from otel_ml.store import table
from otel_ml.store.errors import TensorUnavailableForStep

if TYPE_CHECKING:
    import pandas as pd

    from otel_ml.store.run import Run

_WHERE = ["worker", "mode", "step"]
_STATISTICS = ["count", "min", "max", "mean", "std", "l2", "zero_count", "nan_count", "inf_count"]


def steps(run: Run, modes: Sequence[ModeKeys], workers: Sequence[str]) -> pd.DataFrame:
    blocks = ((worker, run.step_table(mode, worker)) for worker in workers for mode in modes)
    parts = (_step_columns(worker, block) for worker, block in blocks if len(block.steps))
    return _concatenate(parts, [*_WHERE, "global_step", "start", "duration", "failed", "skipped"])


def scalars(run: Run, modes: Sequence[ModeKeys], workers: Sequence[str]) -> pd.DataFrame:
    names = {mode: run.scalar_names(mode) for mode in modes}
    keys = [(worker, mode, name) for worker in workers for mode in modes for name in names[mode]]
    series = ((worker, mode, name, *run.scalars(name, mode, worker)) for worker, mode, name in keys)
    parts = (
        {"worker": worker, "mode": mode.name.lower(), "step": steps, "name": name, "value": values}
        for worker, mode, name, steps, values in series
        if len(steps)
    )
    return _concatenate(parts, [*_WHERE, "name", "value"])


def summaries(
    run: Run, names: Sequence[str], modes: Sequence[ModeKeys], workers: Sequence[str]
) -> pd.DataFrame:
    pandas, rows = _pandas(), []
    for tensor in map(run.tensor, names):
        for worker, mode in ((worker, mode) for worker in workers for mode in modes):
            for step in tensor.summary_steps(mode, worker):
                with contextlib.suppress(TensorUnavailableForStep):
                    statistics = tensor.summary(step, mode, worker)[: len(_STATISTICS)]
                    rows.append((worker, mode.name.lower(), step, tensor.name, *statistics))
    return pandas.DataFrame(rows, columns=[*_WHERE, "name", *_STATISTICS])


def _step_columns(worker: str, block: table.StepBlock) -> dict[str, Any]:
    return {
        "worker": worker,
        "mode": block.mode.name.lower(),
        "step": block.steps,
        "global_step": block.global_steps,
        "start": _pandas().to_datetime(block.starts, unit="ns", utc=True),
        "duration": block.durations / 1e9,
        "failed": block.flags & table.FAILED != 0,
        "skipped": block.flags & table.SKIPPED != 0,
        **{f"phase.{name}": np.where(spent < 0, np.nan, spent / 1e9) for name, spent in block.phases.items()},
    }


def _concatenate(parts: Iterable[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    pandas = _pandas()
    frames = [pandas.DataFrame(part) for part in parts]
    return pandas.concat(frames, ignore_index=True) if frames else pandas.DataFrame(columns=columns)


def _pandas() -> Any:
    try:
        import pandas
    except ImportError:
        raise ImportError("data frames need pandas: pip install 'otel-ml[pandas]'") from None
    return pandas
