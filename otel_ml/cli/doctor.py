"""`otel-ml doctor`."""

from __future__ import annotations

import argparse
import json
from typing import Any

from otel_ml._faults import printable
from otel_ml.cli import layout, terminal
from otel_ml.cli.arguments import BAD_INPUT, add_command, add_json_argument

_VERDICTS = {True: ": accepted", False: ": NOT accepted", None: ""}
_NO_FRAMEWORK = "  none with an adapter is installed; steps can be marked by hand"


def register(subparsers: Any) -> None:
    parser = add_command(
        subparsers,
        "doctor",
        _doctor,
        summary="check the installation, the settings and the endpoints",
        description="Print what a run that was started here would use, and ask each configured endpoint "
        "whether it takes each signal. The requests are empty, so nothing is stored.",
        examples={
            "otel-ml doctor": "Find out why a run is not recorded, or does not reach its backend.",
            "otel-ml doctor --json": "The same, for a script to read.",
        },
        status="0 whatever the endpoints answer, or 2 for a bad setting.",
    )
    add_json_argument(parser)


def _doctor(arguments: argparse.Namespace) -> int:
    from otel_ml.cli.examining import examine

    found = examine()
    if arguments.json:
        terminal.say_json(found)
    else:
        terminal.say("\n".join(_lines(found)))
    for sentence in (*found["warnings"], *found["errors"]):
        terminal.warn(sentence)
    return BAD_INPUT if found["errors"] else 0


def _lines(found: dict[str, Any]) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    settings = {key: f"{_text(each['value'])}  ({each['source']})" for key, each in found["settings"].items()}
    frameworks = {
        name: f"{each['version']}, adapter {each['adapter']}" for name, each in found["frameworks"].items()
    }
    remarks = [found["start_up"]["note"], *found["broken_pins"]]
    sections = {
        "Installation": [line for remark in remarks for line in layout.paragraph(remark, "  ")],
        "Settings": _pairs(settings),
        "OpenTelemetry's variables": [printable(f"  {k}={v}") for k, v in found["variables"].items()],
        "Frameworks": _pairs(frameworks) or [_NO_FRAMEWORK],
        "Measuring": _pairs({"kernel": found["kernel"], "GPUs": found["gpus"]}),
        "Destinations": [line for each in found["destinations"] for line in _destination(each)],
    }
    lines = layout.paragraph(versions, "")
    for title, section in sections.items():
        lines += ["", title, *section] if section else []
    return lines


def _destination(row: dict[str, Any]) -> list[str]:
    head = f"  {row['signal']:9}{row['to']}{_VERDICTS[row['accepted']]}"
    return [printable(head), *layout.paragraph(row["note"], " " * 11)]


def _pairs(pairs: dict[str, str]) -> list[str]:
    width = max(map(len, pairs), default=0)
    return [printable(f"  {name:{width}}  {value}") for name, value in pairs.items()]


def _text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(value) or "-"
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value)
