"""The CPU that otel-ml and its peers add to three PyTorch programs, beside two controls. Linux.

Prints a Markdown table of all that the results file holds, and exits with 1 if that misses a target or loses
to a peer. A measurement replaces its cell in the file, so the table can be filled in several sittings, and
by two commands at once with a `--core` each. The peers are installed in `.venv-peers` when first needed.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from side_by_side import results
from side_by_side.environments import ROOT, python_of
from side_by_side.measuring import measure
from side_by_side.plan import PROGRAMS, ROWS, cell, steps_in

KINDS = sorted({row.kind for row in ROWS.values()})


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--only", nargs="*", choices=[*ROWS, *KINDS], default=KINDS, help="rows, or kinds of row; may be none"
    )
    add("--program", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    add("--core", type=int, default=max(os.sched_getaffinity(0)), help="on which everything runs")
    add("--pairs", type=int, help="in place of each row's own number")
    add("--seconds", type=float, help="of steps on each side of a pair, in place of each row's own")
    add("--results", type=Path, default=ROOT / "otel-ml-runs/overhead.json")
    add("--plot", type=Path, help="an image to draw the results in")
    return parser.parse_args()


def fill(row, program, options):
    planned, pairs = cell(row, program), []
    steps = steps_in(options.seconds or planned.seconds, program)
    for pair in range(options.pairs or planned.pairs):
        pairs.append(measure(row, program, steps, swap=pair % 2))
        told = "  ".join(f"{key} {value:.4g}" for key, value in pairs[-1].items())
        print(f"{row:12}{program:12}{steps:6} steps  {told}", file=sys.stderr)
    results.save(options.results, row, program, {"steps": steps, "pairs": pairs})


def main():
    options = parse()
    os.sched_setaffinity(0, {options.core})
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]  # Every tool has its defaults, and sends nowhere that this shell names.
    for program in options.program:
        for name, row in ROWS.items():
            if name in options.only or row.kind in options.only:
                fill(name, program, options)

    found = results.load(options.results)
    print(results.table(found))
    if options.plot:
        plot = [
            python_of("all"),
            "-m",
            "side_by_side.plot",
            options.results.resolve(),
            options.plot.resolve(),
        ]
        subprocess.run(plot, cwd=ROOT / "benchmarks", check=True)
    sys.exit(any(miss for row in ROWS for name in PROGRAMS for miss in results.misses(found, row, name)))


if __name__ == "__main__":
    main()
