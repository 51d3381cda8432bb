"""What the commands' parsers share: the layout of their help, their errors, and common arguments."""

from __future__ import annotations

import argparse
import difflib
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from otel_ml.cli import terminal

FOUND_SOMETHING, BAD_INPUT = 1, 2  # Exit statuses.

_INDENT = "  "


class Parser(argparse.ArgumentParser):
    """`examples` maps a command line to what it does. `status` says what the exit status means.

    A flag must be spelt out: an abbreviation that works today would break when a new flag shares it.
    """

    def __init__(self, *, examples: Mapping[str, str] | None = None, status: str = "", **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "allow_abbrev": False, "formatter_class": _formatter})
        self.examples, self._status = dict(examples or {}), status

    def format_help(self) -> str:
        """The examples are never wrapped, so that they can be pasted."""
        lines = ["", "examples:"] if self.examples else []
        for command, purpose in self.examples.items():
            lines += [*_wrapped(purpose, f"{_INDENT}# "), _INDENT + command]
        if self._status:
            lines += ["", "exit status:", *_wrapped(self._status, _INDENT)]
        return super().format_help() + "".join(f"{line}\n" for line in lines)

    def print_help(self, file: Any = None) -> None:
        terminal.say(self.format_help().rstrip(), file)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Leaves nothing over: only the command's own parser knows which flag may have been meant."""
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self.error(self._about_unknown(unknown))
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        terminal.warn(f"{message} (see {self.prog} --help)")
        self.exit(BAD_INPUT)

    def _about_unknown(self, words: Sequence[str]) -> str:
        for word in words:
            if word.startswith("-"):
                flag = word.partition("=")[0]
                known = re.findall(r"--[a-z-]+", super().format_help())
                return f"there is no option {flag}{suggestion(flag, known)}"
        return f"one argument too many: {words[0]}"


def add_command(
    subparsers: Any,
    name: str,
    handler: Callable[[argparse.Namespace], int],
    *,
    summary: str,
    description: str,
    examples: Mapping[str, str],
    status: str = "",
    usage: str | None = None,
) -> Parser:
    """`summary` is the command's line in `otel-ml --help`. The `handler` returns the exit status."""
    parser: Parser = subparsers.add_parser(
        name, help=summary, description=description, examples=examples, status=status, usage=usage
    )
    parser.set_defaults(handler=handler)
    return parser


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", help="a run folder, ours or smdebug's, or s3://bucket/prefix"
    )
    parser.add_argument("--attempt", type=int, metavar="N", help="an earlier attempt (default: the newest)")


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print strict JSON")


def suggestion(word: str, known: Iterable[str]) -> str:
    """`; did you mean --json?`, or nothing."""
    known = sorted(set(known))
    close = [each for each in known if word.strip("-") and each.startswith(word)]
    close = close or difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    return f"; did you mean {close[0]}?" if close else ""


def _formatter(prog: str) -> argparse.HelpFormatter:
    return argparse.HelpFormatter(prog, width=terminal.width())


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        text, terminal.width(), initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
