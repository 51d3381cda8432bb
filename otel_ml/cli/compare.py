"""`otel-ml compare`."""

from __future__ import annotations

import argparse
import math
from typing import Any

from otel_ml.cli import terminal
from otel_ml.cli.arguments import FOUND_SOMETHING, add_command, add_json_argument
from otel_ml.cli.progress import Progress
from otel_ml.settings import SettingError


def register(subparsers: Any) -> None:
    parser = add_command(
        subparsers,
        "compare",
        _compare,
        summary="say how a run differs from another",
        description="Say which hyperparameters differ, what got slower in B beyond the noise, and where the "
        "losses and tensors part ways.",
        examples={
            "otel-ml compare runs/first runs/second": "What changed in the second run?",
            "otel-ml compare runs/first runs/second --fail-over 5%": "In CI: fail only on a slowdown.",
            "otel-ml compare runs/first runs/first --attempts 1 2": "Two launches into one folder.",
        },
        status="0 if the runs agree, 1 if they differ or B is slower, 2 for bad input.",
    )
    parser.add_argument("first", metavar="A", help="the run to compare with: a folder, or s3://bucket/prefix")
    parser.add_argument("second", metavar="B", help="the run to judge")
    parser.add_argument(
        "--attempts",
        type=int,
        nargs=2,
        metavar=("M", "N"),
        help="of A and of B (default: the newest of each)",
    )
    parser.add_argument(
        "--fail-over",
        type=_percentage,
        metavar="PERCENT",
        help="give status 1 only if a step or a component got slower by more than this, such as 5%%",
    )
    parser.add_argument(
        "--tolerance",
        type=_not_negative,
        default=1e-6,
        metavar="X",
        help="the relative difference up to which two values agree (default: %(default)s)",
    )
    add_json_argument(parser)
    parser.add_argument("--all", action="store_true", help="cut no list short")


def _compare(arguments: argparse.Namespace) -> int:
    from otel_ml.cli.comparing import as_json, as_text
    from otel_ml.cli.comparing.comparison import compare
    from otel_ml.cli.contents import Contents

    first, second = map(Contents, (arguments.first, arguments.second), arguments.attempts or (None, None))
    with Progress("Reading") as progress:
        comparison = compare(first, second, arguments.tolerance, progress)
    limit = arguments.fail_over
    failed = comparison.differs if limit is None else bool(comparison.slower_than(limit))
    if arguments.json:
        terminal.say_json(as_json.document(comparison, failed))
    else:
        terminal.say(as_text.render(comparison, limit, arguments.all))
    if limit is not None and not comparison.timed:
        # Otherwise a job whose run crashed at once would pass.
        raise SettingError(
            "--fail-over needs times: both runs must have 6 steps of one mode, or 5 calls of one component"
        )
    return FOUND_SOMETHING if failed else 0


def _percentage(text: str) -> float:
    return _not_negative(text, unit="%") / 100


def _not_negative(text: str, unit: str = "") -> float:
    try:
        value = float(text.strip().removesuffix(unit))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(
            f"must be 0 or more, such as {'5%' if unit else '1e-4'}, not {text!r}"
        )
    return value
