"""Every example runs, and does what it says."""

import pytest

from tests.recorded import ROOT, Recorded, python


def run_example(name, folder, **variables):
    """The lines that it prints, and its run."""
    code = (ROOT / "examples" / f"{name}.py").read_text()
    result = python(code, folder, OTEL_ML_OUT_DIR=folder / "run", **variables)
    return result.stdout.splitlines(), Recorded(folder / "run")


def test_every_example_has_a_test():
    """A framework's example is tested beside its adapter."""
    others = "".join(path.read_text() for path in (ROOT / "tests").glob("*/**/test_*.py"))
    names = [path.stem for path in (ROOT / "examples").glob("*.py")]
    assert not [name for name in names if f"test_{name}" not in globals() and name not in others]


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
