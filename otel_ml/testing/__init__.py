"""Test your own marks, adapter or rule: record in memory, with fixed ids and a clock that the test moves.

For example:

    with otel_ml.testing.capture() as captured, otel_ml.step():
        captured.advance(0.25)
    assert captured.steps()[0]["duration"] == 0.25
"""

from otel_ml.testing._capture import capture
from otel_ml.testing._captured import Captured

__all__ = ["Captured", "capture"]
