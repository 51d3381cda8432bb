"""What the two rules on activations share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import TRAIN
from otel_ml.diagnosis.sampling import Streak, Streaks
from otel_ml.store.notes import UNITS, Note

Module = Mapping[str, Any]


class UnitsRule(BuiltIn):
    restarts = True

    steps = 50

    def __init__(self) -> None:
        self._streaks = Streaks()
        self._modules: dict[str, Module] = {}  # Those that are faulty at the latest look.
        self._latest: Mapping[str, Module] = {}
        self._before: Mapping[str, Module] = {}

    def is_faulty(self, module: Module) -> bool | None:
        """None if it is not of a kind that can be."""
        raise NotImplementedError

    def describe(self, names: list[str], first: Module, streak: Streak) -> None:
        raise NotImplementedError

    def on_note(self, note: Note) -> None:
        if note.kind == UNITS and note.mode == TRAIN and note.step is not None:
            modules = note.data["modules"]
            verdicts = {name: self.is_faulty(module) for name, module in modules.items()}
            if any(verdict is not None for verdict in verdicts.values()):
                self.has_data, self._before, self._latest = True, self._latest, modules
                self._modules = {name: modules[name] for name, faulty in verdicts.items() if faulty}
                self._streaks.update(note.step, self._modules)
                self.review(False)

    def review(self, final: bool) -> None:
        names = self._streaks.lasting(self.steps, final)
        if final and not names:
            names = [
                n for n, module in self._modules.items() if self.is_beyond_doubt(module, self._before.get(n))
            ]
        if names := [
            name for name in names if not self.is_harmless(self._modules[name], self._streaks[name])
        ]:
            self.describe(names, self._modules[names[0]], self._streaks[names[0]])
        else:
            self.withdraw()

    def is_harmless(self, module: Module, streak: Streak) -> bool:
        return False

    def is_beyond_doubt(self, module: Module, before: Module | None) -> bool:
        """Whether the last look of a run is enough, with no second."""
        leapt = before is not None and _share(module) - _share(before) >= 0.5
        return bool(module["rows"] >= 16 and (leapt or _share(module) >= 0.99))


def _share(module: Module) -> float:
    return float(module.get("dead", module.get("saturated", 0)))


def named(name: str, module: Module) -> str:
    after = module.get("after", name)
    return _layer(name) if after == name else f"{_layer(name)} (after {_layer(after)})"


def _layer(name: str) -> str:
    """A `Sequential`'s layers are called by their numbers alone."""
    return f"layer {name}" if name.isdigit() else name
