"""`otel-ml doctor`."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from otel_ml._faults import printable
from otel_ml.cli import terminal
from otel_ml.cli.showing import layout


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check the settings, the frameworks and the endpoints",
        description="Print what a run that was started here would use, and ask each configured endpoint "
        "whether it takes each signal. The requests are empty, so nothing is stored.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(handler=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    from otel_ml.cli.examining import examine

    found = examine()
    terminal.say(json.dumps(found, indent=2) if arguments.json else "\n".join(_lines(found)))
    for error in found["errors"]:
        terminal.say(f"otel-ml: {printable(error)}", sys.stderr)
    return 2 if found["errors"] else 0


def _lines(found: dict[str, Any]) -> list[str]:
    lines = layout.paragraph(
        ", ".join(f"{name} {version}" for name, version in found["versions"].items()), ""
    )
    lines += ["", "Settings"]
    lines += _pairs({key: f"{_text(s['value'])}  ({s['source']})" for key, s in found["settings"].items()})
    if found["variables"]:
        lines += ["", "OpenTelemetry's variables"]
        lines += [printable(f"  {name}={value}") for name, value in found["variables"].items()]
    lines += ["", "Frameworks"]
    lines += _pairs(
        {name: f"{f['version']}, adapter {f['adapter']}" for name, f in found["frameworks"].items()}
    )
    lines += (
        [] if found["frameworks"] else ["  none with an adapter is installed; steps can be marked by hand"]
    )
    lines += [
        "",
        "Measuring",
        *_pairs({"kernel": found["kernel"], "GPUs": found["gpus"]}),
        "",
        "Destinations",
    ]
    for each in found["destinations"]:
        verdict = {True: ": accepted", False: ": NOT accepted", None: ""}[each["accepted"]]
        lines.append(printable(f"  {each['signal']:9}{each['to']}{verdict}"))
        lines += layout.paragraph(each["note"], " " * 11)
    return lines


def _pairs(pairs: dict[str, str]) -> list[str]:
    width = max(map(len, pairs), default=0)
    return [printable(f"  {name:{width}}  {value}") for name, value in pairs.items()]


def _text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(value) or "-"
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value)
