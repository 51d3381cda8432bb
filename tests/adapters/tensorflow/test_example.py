from tests.recorded import ROOT
from tests.test_examples import run_example


def test_tape_wine(tmp_path):
    assert "otel" not in (ROOT / "examples" / "tape_wine.py").read_text().lower()
    lines, recorded = run_example("tape_wine", tmp_path, OTEL_ML_ENABLED="true")
    assert float(lines[-1].split()[-1].rstrip("%")) > 90
    assert recorded.counts == {"train": 10 * 7, "eval": 10}
    assert f"test loss {recorded.values('loss', 'eval')[-1]:.3f}" in lines[-1]
    assert recorded.summary("gradients/hidden/kernelGrad").count == 13 * 16
