"""Check each recorded run, and compare the findings with what was planted."""

import json
import re
from collections import defaultdict

import otel_ml
from otel_ml.diagnosis.checking import check


def names(finding, truth):
    """A symptom that is folded into another finding does not count, and nor does a later subject."""
    return (
        finding.rule == truth["rule"]
        and any(re.fullmatch(each, finding.subject) for each in truth["subjects"] or [".*"])
        and truth["step"] in (None, finding.step)
        and truth["worker"] in (None, finding.worker)
    )


def score(root, explain):
    """Print the table, in Markdown."""
    rows, left_out = defaultdict(list), []
    for path in sorted(root.glob("*.json")):
        truth = json.loads(path.read_text())
        if "left_out" in truth:
            left_out.append(f"{path.stem} ({truth['left_out']})")
            continue
        diagnosis = check(otel_ml.open_run(path.with_suffix("")))
        findings = diagnosis.findings
        is_named = any(names(each, truth) for each in findings)
        others = len(findings) - is_named
        rows[truth["rule"]].append((is_named, others, truth))
        if explain and (others or diagnosis.failed or (truth["rule"] and not is_named)):
            _explain(path.stem, truth, diagnosis, is_named)
    if not rows:
        raise SystemExit(f"{root} holds no recorded runs")
    healthy = rows.pop(None, [])
    faulty = [run for runs in rows.values() for run in runs]
    print("| Planted fault | Models | Runs | Named, with the right subject | Runs with other findings |")
    print("|---|---|---|---|---|")
    for rule, runs in sorted(rows.items()):
        print(_row(f"`{rule}`", _models(runs), runs, sum(run[0] for run in runs)))
    found = sum(run[0] for run in faulty)
    print(_row("**All faults**", "", faulty, f"**{found} ({found / max(len(faulty), 1):.1%})**"))
    print(_row("**Healthy runs**", _models(healthy), healthy, ""))
    if left_out:
        print("\nLeft out, because no seed gave what was meant:", ", ".join(left_out))


def _row(title, models, runs, found):
    return f"| {title} | {models} | {len(runs)} | {found} | {sum(bool(run[1]) for run in runs)} |"


def _models(runs):
    return ", ".join(sorted({run[2]["model"] for run in runs}))


def _explain(name, truth, diagnosis, is_named):
    verdict = "FALSE ALARM" if not truth["rule"] else "more than one" if is_named else "MISSED"
    wanted = {key: truth[key] for key in ("rule", "step", "worker") if truth[key] is not None}
    print(f"{verdict}: {name} {wanted or ''}")
    for each in diagnosis.findings:
        print(f"    {each.rule} {each.subject!r} at {each.step} on {each.worker}: {each.evidence[:160]}")
    for rule, error in diagnosis.failed.items():
        print(f"    {rule} raised {error}")
