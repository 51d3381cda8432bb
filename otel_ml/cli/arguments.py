"""Arguments that several commands take."""

import argparse


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", help="a run folder, ours or smdebug's, or s3://bucket/prefix"
    )
    parser.add_argument("--attempt", type=int, metavar="N", help="an earlier attempt (default: the newest)")
