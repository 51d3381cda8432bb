"""A function that is compiled again and again."""

from __future__ import annotations

from dataclasses import dataclass

from otel_ml._text import duration, percent
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import TRAIN
from otel_ml.diagnosis.phrases import between
from otel_ml.store.notes import RECOMPILE, Note
from otel_ml.store.table import StepBlock

_MOST_FUNCTIONS = 256
_ADVICE = {
    "torch.compile": "Pad inputs to a few shapes or compile with dynamic=True, and pass numbers that change "
    "as tensors. TORCH_LOGS=recompiles gives each reason.",
    "tf.function": "Pass tensors in place of Python numbers, and give an input_signature or "
    "reduce_retracing=True. Make the tf.function once, outside the loop.",
}


@dataclass
class _History:
    first: Note
    last: Note
    count: int = 0
    most: int = 0  # The compilations of any one function of that name. Keras makes several.
    seconds: float = 0.0


class Recompiles(BuiltIn):
    """A few are normal: for a last short batch, for evaluation, and when a shape first varies."""

    id = "recompiles"
    needs = "timed steps"
    restarts = True

    count = 4
    share = 0.05
    seconds = 0.25

    def __init__(self) -> None:
        self._functions: dict[str, _History] = {}
        self._spent = 0

    def on_steps(self, block: StepBlock) -> None:
        self._spent += int(block.durations.sum())
        self.has_data = self._spent > 0

    def on_note(self, note: Note) -> None:
        if note.kind != RECOMPILE:
            return
        name = note.data["function"]
        if name in self._functions or len(self._functions) < _MOST_FUNCTIONS:
            history = self._functions.setdefault(name, _History(note, note))
            history.last, history.count = note, history.count + 1
            history.most = max(history.most, note.data["count"])
            history.seconds += note.data.get("seconds", 0)
            self.review(False)

    def review(self, final: bool) -> None:
        self.withdraw()
        functions = self._functions
        names = [name for name, history in functions.items() if self._is_frequent(history)]
        if not names:
            return
        names.sort(key=lambda name: -functions[name].seconds)
        worst, seconds = functions[names[0]], sum(functions[name].seconds for name in names)
        data, share = worst.last.data, seconds / max(self._spent / 1e9, seconds, 1e-9)
        if not data.get("gave_up") and (seconds < self.seconds or share < self.share):
            return
        first = worst.first.step or 0
        evidence = (
            f"{names[0]} was compiled again {worst.count:,} times "
            f"{between(first, worst.last.step or first)}. "
            f"That took {duration(seconds)}, which is {percent(share)} of the steps' time."
        )
        evidence += f" The last reason: {data['reason']}." if data.get("reason") else ""
        evidence += " The compiler then gave up, and it runs uncompiled." if data.get("gave_up") else ""
        advice = _ADVICE.get(data.get("compiler", ""), "Keep the shapes and types of its arguments fixed.")
        numbers = {"count": worst.count, "seconds": seconds, "share": share}
        self.conclude(first, names, evidence, advice, numbers, mode=worst.first.mode or TRAIN)

    def _is_frequent(self, history: _History) -> bool:
        return min(history.count, history.most - 1) >= self.count or bool(history.last.data.get("gave_up"))
