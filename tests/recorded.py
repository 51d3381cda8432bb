"""Record a run in this process or another, and read back all that it left."""

import json
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import otel_ml

ROOT = Path(__file__).parent.parent


class Recorded:
    def __init__(self, folder):
        self.folder = Path(folder)

    @cached_property
    def run(self):
        return otel_ml.open_run(self.folder)

    @property
    def counts(self):
        counts = {mode.name.lower(): len(self.run.step_table(mode).steps) for mode in self.run.modes()}
        return {mode: count for mode, count in counts.items() if count}

    def values(self, name, mode="train"):
        return self.run.scalars(name, mode)[1].tolist()

    def numbers(self, name, mode="train"):
        return self.run.scalars(name, mode)[0].tolist()

    def durations(self, mode="train"):
        return self.run.step_table(mode).durations / 1e9

    def phases(self, mode="train"):
        """Seconds for each step, negative where the phase is absent."""
        return {name: column / 1e9 for name, column in self.run.step_table(mode).phases.items()}

    def summary(self, name, step=0, mode="train"):
        return self.run.tensor(name).summary(step, mode=mode)

    @cached_property
    def spans(self):
        return list(spans_in(self._lines("spans")))

    def traced(self, mode="train"):
        return sorted(span["ml.step"] for span in self.spans if span["name"] == f"{mode} step")

    def points(self, name):
        return [point for point in self._points if point["metric"] == name]

    @property
    def metric_names(self):
        return {point["metric"] for point in self._points}

    @cached_property
    def _points(self):
        return list(points_in(self._lines("metrics")))

    def _lines(self, signal):
        paths = sorted(self.folder.glob(f"otel/**/{signal}*.jsonl"))
        return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def flat(item):
    """An OTLP JSON span, point or resource, with its attributes as keys of its own."""
    attributes = {}
    for attribute in item.get("attributes", ()):
        ((kind, value),) = attribute["value"].items()
        attributes[attribute["key"]] = int(value) if kind == "intValue" else value
    return {**item, **attributes}


def spans_in(requests):
    for request in requests:
        for resource in request["resourceSpans"]:
            for scope in resource["scopeSpans"]:
                yield from ({**flat(span), "resource": flat(resource["resource"])} for span in scope["spans"])


def points_in(requests):
    for request in requests:
        for resource in request["resourceMetrics"]:
            for metric in (metric for scope in resource["scopeMetrics"] for metric in scope["metrics"]):
                kind = next(
                    key for key in ("gauge", "sum", "histogram", "exponentialHistogram") if key in metric
                )
                for point in metric[kind]["dataPoints"]:
                    yield {**flat(point), "metric": metric["name"], "kind": kind}


@contextmanager
def recording(folder, **settings):
    with otel_ml.init(out_dir=folder, quiet=True, **settings):
        yield Recorded(folder)


def warnings_in(result):
    """Ours, without the summary at the end."""
    lines = [line for line in result.stderr.splitlines() if line.startswith("otel-ml: ")]
    return lines[:-1] if "\n  steps  " in result.stderr else lines


def python(code, cwd, *arguments, check=True, **variables):
    """Run a script in a new interpreter, with these variables."""
    script = Path(cwd) / "script.py"
    script.write_text(textwrap.dedent(code))
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **{k: str(v) for k, v in variables.items()}}
    command = [sys.executable, script, *arguments]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
    assert not check or (result.returncode == 0 and "Traceback" not in result.stderr), result.stderr
    return result
