"""Plant faults in real training runs, beside healthy ones, and see what diagnosis says.

Rules are tuned on one half. The other has its own seeds, sizes, layers and steps, and is published.
"""

import argparse
from pathlib import Path

from .cases import HALVES
from .recording import GROUPS, record_half
from .scoring import score

parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
parser.add_argument("command", choices=["record", "score"])
parser.add_argument("half", choices=HALVES)
parser.add_argument("folder", type=Path, help="each half has a folder in it")
parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS, help="to record")
parser.add_argument("--only", default="", help="record the cases whose names hold this")
parser.add_argument("--explain", action="store_true", help="show the findings of each run that scored badly")
options = parser.parse_args()
if options.command == "record":
    raise SystemExit(record_half(options.half, options.folder / options.half, options.groups, options.only))
score(options.folder / options.half, options.explain)
