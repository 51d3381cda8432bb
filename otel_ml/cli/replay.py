"""`otel-ml replay`."""

from __future__ import annotations

import argparse
from typing import Any

from otel_ml._faults import printable
from otel_ml._text import counted
from otel_ml.cli import terminal
from otel_ml.cli.arguments import add_command, add_run_arguments
from otel_ml.settings import SettingError
from otel_ml.store.errors import RunError

_NOUNS = {"traces": "spans", "metrics": "metric points"}


def register(subparsers: Any) -> None:
    parser = add_command(
        subparsers,
        "replay",
        _replay,
        summary="send a stored run to an OTLP endpoint, or a spool to S3",
        description="Send a stored run's spans and metrics, with their original times. "
        "The OTEL_EXPORTER_OTLP_* variables apply, as in a live run.",
        examples={
            "otel-ml replay runs/first --endpoint http://localhost:4318": "Send a run to a Collector.",
            "otel-ml replay runs/first": "Send it to OTEL_EXPORTER_OTLP_ENDPOINT.",
            "otel-ml replay --upload SPOOL": "Finish an upload to S3. The run's warning named the spool.",
        },
        status="0 if all was delivered, or else 2.",
    )
    add_run_arguments(parser)
    parser.add_argument("--endpoint", metavar="URL", help="for both signals, in place of the variables")
    parser.add_argument(
        "--upload",
        action="store_true",
        help="the folder is a spool that S3 did not get: send it, and delete it",
    )


def _upload(arguments: argparse.Namespace) -> int:
    from otel_ml.store.leftovers import send_spool

    if arguments.endpoint or arguments.attempt:
        raise SettingError(
            "--upload goes with neither --endpoint nor --attempt: a spool knows its destination"
        )
    files, url = send_spool(arguments.folder)
    terminal.say(printable(f"Sent {counted(files, 'file')} to {url}"))
    return 0


def _replay(arguments: argparse.Namespace) -> int:
    if arguments.upload:
        return _upload(arguments)
    from otel_ml.cli.contents import Contents
    from otel_ml.cli.progress import Progress
    from otel_ml.cli.replaying.sending import Replay
    from otel_ml.telemetry.sending import stock, variables

    replay, given = Replay(Contents(arguments.folder, arguments.attempt)), (arguments.endpoint or "").strip()
    try:
        links = [
            stock.link(signal, variables.OTLP, given)
            for signal in variables.SIGNALS
            if variables.exporter_names(signal, default=variables.OTLP)
            and (
                given
                or variables.OTLP in variables.exporter_names(signal)
                or variables.otlp(signal, "ENDPOINT")[1]
            )
        ]
    except variables.Misconfigured as error:
        raise SettingError(str(error)) from None
    if not links:
        raise SettingError("there is nowhere to send to: give --endpoint, or set OTEL_EXPORTER_OTLP_ENDPOINT")
    if not (links := [link for link in links if replay.size(link.signal)]):
        raise RunError(f"{arguments.folder} holds nothing of the signals that have an endpoint")
    for link in links:
        with Progress(link.signal) as progress:
            replay.send(link, progress)
        if count := replay.sent[link.signal]:
            terminal.say(printable(f"Sent {count:,} {_NOUNS[link.signal]} to {link.address}"))
    if replay.failed or not replay.sent.total():
        raise RunError("not all of the run was delivered" if replay.sent.total() else "nothing was delivered")
    return 0
