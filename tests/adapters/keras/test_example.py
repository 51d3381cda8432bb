from tests.recorded import ROOT
from tests.test_examples import run_example


def test_keras_digits(tmp_path):
    assert "otel" not in (ROOT / "examples" / "keras_digits.py").read_text().lower()
    lines, recorded = run_example("keras_digits", tmp_path, OTEL_ML_ENABLED="true")
    assert float(lines[-1].split()[-1].rstrip("%")) > 93
    assert recorded.counts == {"train": 8 * 45, "eval": 8 * 12}
    assert sum(recorded.values("batch_size")) == 8 * 1437
    assert recorded.summary("gradients/hidden/kernelGrad").count == 64 * 64
