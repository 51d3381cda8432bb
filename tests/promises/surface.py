"""Everything that users may rely on, a line each. `public.txt` holds what has been promised so far.

`python -m tests.promises.surface` adds what is new to that file, and refuses if a promise is broken.
"""

import argparse
import ast
import enum
import inspect
import re
import sys
import textwrap
from abc import ABC
from importlib import import_module
from pathlib import Path

from otel_ml import cli
from otel_ml.adapters import registry
from otel_ml.diagnosis.rulebook import thresholds_of
from otel_ml.diagnosis.rules import BUILT_IN
from otel_ml.settings import config_file, resolution
from otel_ml.telemetry import gpus, instruments, names, pauses, system
from tests.promises.signatures import accepts_every_call, spelled
from tests.recorded import ROOT

SNAPSHOT = Path(__file__).with_name("public.txt")

MODULES = ("otel_ml", "otel_ml.testing", "otel_ml_exporters")

# Users are handed instances of these, and never make one.
HANDED_OUT = {
    "Session": "otel_ml.adapters.session",
    "Run": "otel_ml",
    "Captured": "otel_ml.testing",
    "Event": "otel_ml.store.event_parser",
    "Loop": "otel_ml.adapters.public",
    "Finding": "otel_ml.diagnosis.finding",
    "Steps": "otel_ml.diagnosis.given",
    "Tensors": "otel_ml.diagnosis.given",
    "Statistics": "otel_ml.diagnosis.given",
    "Tensor": "otel_ml.store.tensor",
    "StepBlock": "otel_ml.store.table",
    "Note": "otel_ml.store.notes",
    "Buckets": "otel_ml.tensors",
}
_PROTOCOLS = ("__call__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__len__", "__getitem__")


def current():
    """By subject, with its details or "" if it has none."""
    parts = _python, _commands, _settings, _rules, _signals, _packaging
    return {subject: details for part in parts for subject, details in sorted(part())}


def promised():
    lines = SNAPSHOT.read_text(encoding="utf-8").splitlines()
    return {subject: details for subject, _, details in (line.partition(": ") for line in lines)}


def broken(before, now):
    """A sentence for each promise that is no longer kept."""
    problems = []
    for subject, details in before.items():
        if subject not in now:
            problems.append(f"{subject} is gone")
        elif not _keeps(details, now[subject]):
            problems.append(f"{subject} was {details}, and is {now[subject]}")
    return problems


def _keeps(old, new):
    return accepts_every_call(old, new) if old.startswith("(") and new.startswith("(") else old == new


def _python():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from _described(f"python {module.__name__}.{name}", getattr(module, name))
    yield "python otel_ml.__version__", type(import_module("otel_ml").__version__).__name__
    for name, module in HANDED_OUT.items():
        yield from _members(f"object {name}", getattr(import_module(module), name))


def _described(subject, value):
    if subject.rpartition(".")[2] in HANDED_OUT:
        yield subject, ""
    elif inspect.isclass(value):
        is_built = not issubclass(value, enum.Enum) and any("__init__" in vars(each) for each in _ours(value))
        yield subject, spelled(value) if is_built else ""
        bases = (
            each
            for each in value.__mro__[1:-1]
            if each not in (ABC, BaseException) and each.__name__[0] != "_"
        )
        yield from ((f"{subject} is a {each.__name__}", "") for each in bases)
        yield from _members(subject, value)
    elif callable(value):
        yield subject, spelled(value)
    else:
        yield subject, repr(sorted(value) if isinstance(value, set | frozenset) else value)


def _ours(kind):
    return [each for each in kind.__mro__ if each.__module__.startswith("otel_ml")]


def _members(subject, kind):
    own = {name for each in _ours(kind) for name in (*vars(each), *_instance_attributes(each))}
    for name in own | set(getattr(kind, "__members__", ())):
        if name in _PROTOCOLS or not name.startswith("_"):
            value = getattr(kind, name, None)
            if isinstance(value, enum.Enum | str):
                yield f"{subject}.{name}", repr(getattr(value, "value", value)) if name.isupper() else ""
            else:
                yield f"{subject}.{name}", spelled(value) if inspect.isroutine(value) else ""
    for place, name in enumerate(getattr(kind, "_fields", ())):
        yield f"{subject}[{place}]", name


def _instance_attributes(kind):
    yield from inspect.get_annotations(kind)
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) == "self" else []


def _commands(parser=None, command="otel-ml"):
    actions = (parser or cli.build_parser())._actions
    for place, action in enumerate(each for each in actions if not each.option_strings):
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield f"command {name}", ""
                yield from _commands(subparser, name)
        else:
            yield f"command {command} argument {place + 1}", ""
    for action in actions:
        for flag in action.option_strings:
            yield (
                f"flag {command} {flag}",
                {0: "", None: "takes 1"}.get(action.nargs, f"takes {action.nargs}"),
            )
            yield from ((f"flag {command} {flag} {choice}", "") for choice in action.choices or ())


def _settings():
    sources = [*(ROOT / "otel_ml").rglob("*.py"), *ROOT.glob("*.pth")]
    spelled_out = re.findall(r'"(OTEL_ML_[A-Z_]+)"', "".join(each.read_text("utf-8") for each in sources))
    derived = (name for each in resolution._VARIABLES.values() for name in each)
    yield from ((f"variable {name}", "") for name in {*spelled_out, *derived})
    yield from ((f"file key {key}", "") for key in config_file._OUR_KEYS)
    yield from ((f"file key collections.NAME.{key}", "") for key in config_file._COLLECTION_KEYS)
    yield from ((f"adapter {name}", "") for name in (*registry.ADAPTERS, *registry.ALIASES))


def _rules():
    for rule in BUILT_IN:
        yield f"rule {rule.id}", ""
        yield from ((f"rule {rule.id}.{name}", "") for name in thresholds_of(rule))


def _signals():
    values = [value for module in (instruments, system, gpus, pauses) for value in vars(module).values()]
    found = [value for value in values if isinstance(value, instruments.Instrument)]
    for each in [*found, instruments.of_collection(import_module("otel_ml").Collection("collection"))]:
        yield f"metric {each.name}", f"{each.kind} {each.unit}".strip()
        yield from ((f"metric {each.name} by {key}", "") for key in each.keys)
    constants = (value for name, value in vars(names).items() if name.isupper())
    yield from (
        (f"name {value}", "") for value in constants if f"{value}" not in {each.name for each in found}
    )
    yield from ((f"name {names.step_span(mode)}", "") for mode in ("train", "eval", "predict"))


def _packaging():
    toml = import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    project = toml.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    yield from ((f"extra {name}", "") for name in project["optional-dependencies"])
    yield from ((f"script {name}", "") for name in project["scripts"])
    for group, entries in project["entry-points"].items():
        yield from (
            (f"entry point {group} {name}", "") for name in entries if group.startswith("opentelemetry")
        )


if __name__ == "__main__":
    surface = current()
    if problems := broken(promised(), surface):
        sys.exit("\n".join(["Programs written for an earlier release would break:", *problems]))
    lines = (f"{subject}: {details}" if details else subject for subject, details in surface.items())
    SNAPSHOT.write_text("\n".join(lines) + "\n", encoding="utf-8")
