"""The manual's tables say what the code has: nothing less, and nothing more."""

import inspect
import re
from functools import cache

import pytest
from opentelemetry import environment_variables as api_variables
from opentelemetry.sdk import environment_variables as sdk_variables

import otel_ml
from otel_ml.adapters.public import Loop
from otel_ml.adapters.registry import ADAPTERS
from otel_ml.diagnosis.rules import BUILT_IN
from otel_ml.settings import resolve
from otel_ml.store import notes
from otel_ml.telemetry import names
from otel_ml.testing import Captured
from tests.docs.pages import MANUAL, README, Page, code_in, page
from tests.promises import surface
from tests.recorded import ROOT

KINDS = {
    "duration": "Histogram",
    "tensor": "Exponential histogram",
    "gauge": "Gauge",
    "counter": "Counter",
    "level": "UpDownCounter",
}
MODE_PREFIX = re.compile(r"^(train|eval|predict|global)\.")
promised = cache(surface.current)


def named(prefix):
    """What the code has of one kind, such as "variable"."""
    start = f"{prefix} "
    return {subject.removeprefix(start) for subject in promised() if subject.startswith(start)}


def called(cells):
    return {name.partition("(")[0] for name in cells}


# Each of these gives what its page says, and what the code has.


def arguments(settings):
    listed = settings.column("Argument and file key") | settings.column("Argument")
    return listed, set(inspect.signature(otel_ml.init).parameters)


def variables(settings):
    return settings.column("Variable"), named("variable")


def variables_by_key(settings):
    rows = [row for row in settings.rows("Variable") if row["Variable"] and row["Argument and file key"]]
    listed = {code_in(row["Argument and file key"])[0]: code_in(row["Variable"])[0] for row in rows}
    return listed, {key: f"OTEL_ML_{key.upper()}" for key in listed}


def defaults(settings):
    """A default is written as its variable would be, and is blank where the setting has none."""
    unset, listed, real = resolve({}, {}), {}, {}
    for row in settings.rows("Default"):
        for key in code_in(row["Argument and file key"]):
            value = getattr(unset, key, None)
            real[key] = value if value or value is False else None
            given = {code_in(row["Variable"])[0]: text for text in code_in(row["Default"])}
            listed[key] = getattr(resolve({}, given), key) if given else None
    return listed, real


def file_keys(settings):
    top, inner = settings.column("Argument and file key") - {"config"}, set()
    for row in settings.rows("Key", "Where"):
        top.update(code_in(row["Key"]) if row["Where"] in ("Both", "The top") else ())
        inner.update(code_in(row["Key"]) if row["Where"] in ("Both", "A collection") else ())
    keys = named("file key")
    real_inner = {key.removeprefix("collections.NAME.") for key in keys if key.startswith("collections.")}
    real_top = {key for key in keys if not key.startswith("collections.")}
    return (top, inner), tuple({MODE_PREFIX.sub("", key) for key in each} for each in (real_top, real_inner))


def metrics(signals):
    listed = {
        name.replace("<collection>", "collection"): (row["Kind"], set(code_in(row["Attributes"])))
        for row in signals.rows("Metric")
        for name in code_in(row["Metric"])
    }
    real = {}
    for name in (each for each in named("metric") if " by " not in each):
        kind, _, unit = promised()[f"metric {name}"].partition(" ")
        real[name] = KINDS[kind] + ", s" * (unit == "s"), named(f"metric {name} by")
    return listed, real


def spans(signals):
    listed = {name for name in signals.column("Span") if " " in name or name in _INCIDENTS}
    return listed, {*map(names.step_span, ("train", "eval", "predict")), *_INCIDENTS}


_INCIDENTS = (names.FINDING, notes.STALL, notes.FAILURE)


def attributes(signals):
    listed = signals.column("Attribute", "Span") | signals.column("Attributes") | signals.column("Name")
    of_metrics = {each.partition(" by ")[2] for each in named("metric") if " by " in each}
    others = {name for name in named("name") if "." in name.strip(".") and not name.endswith(".")}
    return listed, of_metrics | others | {names.LOSS, names.FIRST_ITEM}


def rules(diagnosis):
    listed = {
        code_in(row["Rule"])[0]: {
            name: float(value) for name, value in re.findall(r"`(\w+)` ([^,]+)", row["Thresholds"])
        }
        for row in diagnosis.rows("Rule")
    }
    real = {rule.id: {} for rule in BUILT_IN}
    for rule in BUILT_IN:
        for name in named("rule"):
            if name.startswith(f"{rule.id}."):
                real[rule.id][name.partition(".")[2]] = getattr(rule, name.partition(".")[2])
    return listed, real


def commands(commands):
    listed = {code_in(row["Command"])[0]: set(code_in(row["Options"])) for row in commands.rows("Options")}
    real = {
        command: {flag for flag in named(f"flag {command}") if " " not in flag} - {"-h", "--help"}
        for command in named("command")
        if " " not in command
    }
    return listed, real


def formats(commands):
    return commands.column("Format"), named("flag export --to")


def adapters(frameworks):
    return frameworks.column("Adapter"), set(ADAPTERS)


def alerts(backends):
    text = (ROOT / "exporters" / "backends" / "alerts.yml").read_text(encoding="utf-8")
    return backends.column("Alert"), set(re.findall(r"alert: (\w+)", text))


def markers(recording):
    listed = {cell for row in recording.rows("Call") for cell in code_in(row["Call"]) if "..." not in cell}
    real = set()
    for name in called(listed):
        parameters = inspect.signature(getattr(otel_ml, name)).parameters
        real.add(f"{name}({', '.join(parameters)})")
    return {re.sub(r"=[^,)]+", "", cell) for cell in listed}, real


def component_arguments(serving):
    return serving.column("Argument"), set(inspect.signature(otel_ml.component).parameters)


def reading(run_folder):
    listed = called(run_folder.column("On a run")), called(run_folder.column("On a tensor"))
    members = [name.partition(".") for name in named("object") if "._" not in name]
    return listed, tuple({name for kind, _, name in members if kind == each} for each in ("Run", "Tensor"))


def members(kind):
    return {name for name in (*dir(kind), *inspect.get_annotations(kind)) if not name.startswith("_")}


def interfaces(architecture):
    listed = [called(architecture.column(f"On {each}")) for each in ("an adapter", "a loop", "a rule")]
    return listed, [members(each) for each in (otel_ml.Adapter, Loop, otel_ml.Rule)]


def captured(recording):
    return called(recording.column("On the result")), members(Captured)


def extras(settings):
    return settings.column("Extra"), named("extra") - {"instruments"}


def make_targets(architecture):
    listed = {cell.removeprefix("make ") for cell in architecture.column("Target")}
    makefile = (ROOT / "Makefile").read_text(encoding="utf-8").replace("\\\n", "")
    return listed, set(re.search(r"^\.PHONY:(.*)", makefile, re.MULTILINE)[1].split()) - {"optional-tools"}


# Each with its page, and a piece of that page to spoil.
TABLES = [
    (arguments, "settings", "| `views` |", "| `view` |"),
    (variables, "settings", "`OTEL_ML_ENABLED` |", "|"),
    (variables_by_key, "settings", "| `OTEL_ML_QUIET` |", "| `OTEL_ML_RULES` |"),
    (defaults, "settings", "| `30` |", "| `60` |"),
    (file_keys, "settings", "| `save_all` | The top", "| `save_all` | Both"),
    (metrics, "signals", "| `ml.loss` | Gauge", "| `ml.loss` | Counter"),
    (spans, "signals", "`eval step`", "`test step`"),
    (attributes, "signals", "`ml.step.skipped`", "`ml.skipped`"),
    (rules, "diagnosis", "`rise` 0.15", "`rise` 0.25"),
    (commands, "commands", "`--follow`, ", ""),
    (formats, "commands", "| `csv` |", "| `csv`, `parquet` |"),
    (adapters, "frameworks", "| `jax` |", "| |"),
    (alerts, "backends", "`MLStall`", "`MLHang`"),
    (markers, "recording", "`save_scalar(name, value)`", "`save_scalar(key, value)`"),
    (component_arguments, "serving", "| `histogram` |", "| `metric` |"),
    (reading, "run-folder", "| `sharded` |", "| `shards` |"),
    (interfaces, "architecture", "`tensors_due`", "`is_due`"),
    (captured, "recording", "`findings()`, ", ""),
    (extras, "settings", "| `s3` |", "| `aws` |"),
    (make_targets, "architecture", "| `make lint` |", "| `make check` |"),
]


@pytest.mark.parametrize(("table", "name", "old", "new"), TABLES, ids=[each[0].__name__ for each in TABLES])
def test_a_table_agrees_with_the_code_and_a_spoiled_one_does_not(table, name, old, new):
    listed, real = table(found := page(name))
    assert listed == real
    listed, real = table(Page(found.path, found.text.replace(old, new)))
    assert listed != real


def test_all_that_a_run_sends_is_listed(record):
    signals = page("signals")
    with pytest.raises(ZeroDivisionError), record() as recorded:
        with otel_ml.component("stage"):
            pass
        for number in otel_ml.steps(range(3)):
            with otel_ml.phase("forward"):
                otel_ml.save_scalar("batch_size", 2 / (2 - number))
                otel_ml.save_scalar("loss", float("nan"))
                otel_ml.save_tensor("scores", [1.0], collection="collection")

    sent = {span["name"] for span in recorded.spans}
    assert {"train step", "failure"} <= sent <= signals.column("Span") | {"stage"}
    keys = {each["key"] for span in recorded.spans for each in span["attributes"]}
    assert keys <= signals.column("Attribute", "Span")
    assert {"ml.loss"} < recorded.metric_names <= set(metrics(signals)[0])
    assert signals.column("Attribute", "Value") - signals.column("Attribute", "Span") <= set(
        recorded.spans[0]["resource"]
    )


def test_the_readme_lists_every_page_and_counts_the_rules():
    listed = [re.search(r"\((.*)\)", row["Page"])[1] for row in README.rows("Page")]
    assert sorted(listed) == [f"docs/{each}" for each in MANUAL]
    assert ("Nineteen rules" in README.text) == (len(BUILT_IN) == 19)


def test_the_standard_variables_are_those_that_the_code_or_the_sdk_reads():
    listed = set()
    for row in page("backends").rows("Variable", "Effect"):
        cells = code_in(row["Variable"])
        listed.update(f"OTEL_EXPORTER_OTLP{name}" if name.startswith("_") else name for name in cells)
    listed.update(re.findall(r"OTEL_EXPORTER_PROMETHEUS_\w+", page("backends").prose))
    source = "".join(path.read_text("utf-8") for path in (ROOT / "otel_ml").rglob("*.py"))
    read = set(re.findall(r'"(OTEL_(?!ML_)[A-Z_]+[A-Z])"', source))
    assert {"OTEL_SDK_DISABLED"} < read <= listed <= {*dir(api_variables), *dir(sdk_variables)}
