"""`otel-ml run`."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("run", help="run a script and record it")
    parser.add_argument("script", nargs=argparse.REMAINDER)
    parser.set_defaults(handler=_run)


def _run(arguments: argparse.Namespace) -> int:
    os.execve(sys.executable, [sys.executable, *arguments.script], {**os.environ, "OTEL_ML_ENABLED": "true"})
