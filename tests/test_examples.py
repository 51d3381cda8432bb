"""Every example runs, and does what it says."""

import ast
import re

import pytest

from tests.docs.pages import PAGES
from tests.recorded import ROOT, Recorded, python

# The functions that run an example, and where its name is in their first argument.
RUNNERS = {
    "run_example": r"^'(\w+)'$",
    "python": r"^\(ROOT / 'examples' / '(\w+)\.py'\)\.read_text\(",
    "serving": r"^uvicorn\('(serve_\w+):app'",
}


def run_example(name, folder, **variables):
    """The lines that it prints, and its run."""
    code = (ROOT / "examples" / f"{name}.py").read_text()
    result = python(code, folder, OTEL_ML_OUT_DIR=folder / "run", **variables)
    return result.stdout.splitlines(), Recorded(folder / "run")


def examples_run_in(source):
    """Those that a test of this module, not marked to be skipped, gives to something that runs them."""
    for test in ast.parse(source).body:
        if not isinstance(test, ast.FunctionDef) or not test.name.startswith("test_"):
            continue
        if any(re.search(r"skip\b|xfail", ast.unparse(mark)) for mark in test.decorator_list):
            continue
        nodes = list(ast.walk(test))
        values = {ast.unparse(each.targets[0]): each.value for each in nodes if isinstance(each, ast.Assign)}
        for call in (each for each in nodes if isinstance(each, ast.Call) and each.args):
            if pattern := RUNNERS.get(ast.unparse(call.func)):
                given = values.get(ast.unparse(call.args[0]), call.args[0])
                yield from re.findall(pattern, ast.unparse(given))


def test_every_example_is_run():
    """A framework's example is run beside its adapter's tests, and some by the pages that show them."""
    sources = [path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py")]
    run = {name for source in sources for name in examples_run_in(source)}
    blocks = [block for page in PAGES for block in page.blocks if (block.language, block.marks) == ("sh", ())]
    run.update(name for block in blocks for name in re.findall(r" examples/(\w+)\.py", block.text))
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == run


@pytest.mark.parametrize(
    ("source", "run"),
    [
        ("def test(): pass\ndef test_it(): run_example('a', folder)", ["a"]),
        ("def test_it():\n code = (ROOT / 'examples' / 'a.py').read_text()\n python(code)", ["a"]),
        ("def test_it():\n code = (ROOT / 'examples' / 'a.py').read_text()\n python('pass')", []),
        ("def test_a(): pass  # run_example('a', folder)", []),
        ("def unused(): run_example('a', folder)", []),
        ("@pytest.mark.skip\ndef test_it(): run_example('a', folder)", []),
    ],
)
def test_naming_an_example_is_not_running_it(source, run):
    assert list(examples_run_in(source)) == run


def test_digits(tmp_path):
    assert "otel" not in (ROOT / "examples" / "digits.py").read_text().lower()
    lines, recorded = run_example("digits", tmp_path, OTEL_ML_ENABLED="true")
    assert float(lines[-1].split()[-1].rstrip("%")) > 95
    assert recorded.counts == {"train": 12 * 45, "eval": 12 * 3}
    assert set(recorded.phases()) == {"data", "forward", "backward", "optimizer", "checkpoint", "other"}
    assert sum(recorded.values("batch_size")) == 12 * 1438
    losses = recorded.values("loss")
    assert losses[0] == pytest.approx(2.3, abs=0.1)
    assert sum(losses[-45:]) / 45 < 0.2
    assert recorded.summary("Net_hidden.weight").count == 1024 * 64
    assert recorded.summary("gradient/Net_head.bias").count == 10


def test_by_hand(tmp_path):
    lines, recorded = run_example("by_hand", tmp_path)
    assert lines[0] == "101 steps, phases: data, forward, backward, optimizer, other"
    steps, losses, norms, *weights = zip(*(map(float, line.split()) for line in lines[2:]), strict=True)
    assert steps == (0, 20, 40, 60, 80, 100)
    assert losses[-1] < losses[0] / 100
    assert norms[-1] < norms[0] / 10
    assert [column[0] for column in weights] == [0, 0, 0]
    assert [column[-1] for column in weights] == pytest.approx([2, -3, 0.5], abs=0.02)
    assert recorded.run.tensor_names() == ["line.weight", "scalar/loss"]


def test_views(tmp_path):
    lines, recorded = run_example("views", tmp_path)
    rows = [tuple(line.split()[:4]) for line in lines[1:]]
    each_step = [
        ("gradients.all", "(merged)", str(20 * 50 + 50 + 50 * 2 + 2), "3"),
        ("gradients.head", "gradient/Net_head.weight", "100", "0"),
        ("gradients.head", "gradient/Net_head.bias", "2", "0"),
    ]
    assert sorted(rows) == sorted(each_step * 2)
    assert not recorded.run.summary_names(regex="^Net_")  # The weights and biases were dropped.
    gradients = [recorded.summary(name) for name in recorded.run.summary_names(collection="gradients")]
    merged = recorded.points("gradients.all")[0]
    assert merged["min"] == min(each.min for each in gradients)
    assert merged["max"] == max(each.max for each in gradients)
