"""The JSON file of results, which several sittings may fill at once, and the table that is made of it."""

import fcntl
import json
import statistics

from side_by_side.plan import PROGRAMS, ROWS, cell

# Lines below one of our rows, for what else its pairs tell.
ASIDES = {"own": "its own estimate", "collector": "the Collector's process, apart"}


def load(path):
    """By row and program: the number of `steps`, and what each of the `pairs` measured."""
    if not path.exists():
        return {}
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        return json.loads(file.read() or "{}")


def save(path, row, program, result):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        results = json.loads(file.read() or "{}")
        results.setdefault(row, {})[program] = result
        file.truncate(0)
        file.write(json.dumps(results, indent=1))


def values(results, row, program, key="added"):
    return [pair[key] for pair in results.get(row, {}).get(program, {}).get("pairs", ()) if key in pair]


def median(results, row, program, key="added"):
    found = values(results, row, program, key)
    return statistics.median(found) if found else None


def step_ms(results, program):
    """The median over every pair's bare side."""
    steps = [step for row in ROWS for step in values(results, row, program, "step")]
    return 1e3 * statistics.median(steps) if steps else None


def misses(results, row, program):
    """The target, if one of our rows is over it, and each peer that costs less."""
    added, target = median(results, row, program), cell(row, program).target
    if added is None or ROWS[row].kind != "ours":
        return
    if target is not None and added > target:
        yield f"misses {target}%"
    for name, peer in ROWS.items():
        theirs = median(results, name, program)
        if peer.kind == "peer" and theirs is not None and theirs < added:
            yield f"loses to {peer.title}"


def number(percent):
    decimals = 2 if abs(percent) < 3 else 1 if abs(percent) < 30 else 0
    return f"{percent:,.{decimals}f}".replace("-", "\N{MINUS SIGN}")


def entry(results, row, program):
    if not (added := values(results, row, program)):
        return ""
    spread = f" ({number(min(added))} to {number(max(added))})" if len(added) > 1 else ""
    verdicts = "".join(f", **{miss}**" for miss in misses(results, row, program))
    return f"{number(statistics.median(added))}%{spread}{verdicts}"


def table(results):
    """Markdown: the median CPU added, with the lowest and highest pair."""
    programs = [name for name in PROGRAMS if step_ms(results, name)]
    heads = (f"{PROGRAMS[name].title}, {step_ms(results, name):.3g} ms" for name in programs)
    lines = [["Added CPU", "Records", *heads]]
    for row in filter(results.get, ROWS):
        lines.append([ROWS[row].title, ROWS[row].records, *(entry(results, row, name) for name in programs)])
        for key, title in ASIDES.items():
            asides = [median(results, row, name, key) for name in programs]
            if any(each is not None for each in asides):
                lines.append([f"… {title}", "", *("" if a is None else f"{number(a)}%" for a in asides)])
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, "|---" * len(lines[0]) + "|", *body])
