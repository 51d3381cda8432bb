"""How far an update moves each parameter, from a fixed sample of its values, on summarised steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from otel_ml.adapters import evidence
from otel_ml.adapters.pytorch import private
from otel_ml.adapters.pytorch.models import ByIdentity, Named
from otel_ml.recording.lane import EVIDENCE
from otel_ml.recording.passes import Pass
from otel_ml.telemetry.step import TRAIN, Step
from otel_ml.tensors._torch_private import unobserved
from otel_ml.tensors._torch_streams import upload

if TYPE_CHECKING:
    from otel_ml.adapters.pytorch.context import Context
    from otel_ml.recording.catalog import Look


class _Row(NamedTuple):
    name: str
    parameter: torch.Tensor
    owned: bool
    before: torch.Tensor
    after: torch.Tensor
    gradient: torch.Tensor


class Movements:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._places: dict[tuple[int, torch.device], torch.Tensor] = {}
        self._last: ByIdentity[torch.Tensor] = ByIdentity()  # Each parameter's sample, when last seen.

    def update_begins(self, look: Look, parameters: Named) -> Callable[[Pass], None] | None:
        """Call the result with the step, once the optimizer of these parameters is done."""
        if not evidence.is_due(look):
            return None
        with evidence.charged(self._context.run.recorder), unobserved():
            before = [(name, each, self._sample(each)) for name, each in parameters if self._is_ours(each)]
        return partial(self._update_ends, before)

    def _update_ends(self, before: list[tuple[str, torch.Tensor, torch.Tensor | None]], step: Pass) -> None:
        context, lane = self._context, self._context.run.recorder.lane(TRAIN)
        if context.run.current() is None and EVIDENCE not in lane.due(lane.upcoming):
            return  # It might have been another optimizer's turn in a summarised step, and was not.
        with evidence.charged(context.run.recorder), unobserved():
            context.origins.remember_versions(each for _, each, _ in before)
            context.origins.after_update(step, [each for _, each, _ in before])
            rows = [self._row(name, each, sample) for name, each, sample in before if sample is not None]
            rates = self._rates()
            left_out, resting = self._in_no_optimizer(step, rates)
            rows += [self._row(name, each, None) for name, each in left_out]
            groups = defaultdict(list)
            for row in filter(None, rows):
                groups[row.after.device, row.after.dtype].append(row)
            for group in groups.values():
                labels = [
                    (row.name, row.owned, rates.get(id(row.parameter)), row.name in resting) for row in group
                ]
                context.devices.read_list(step, self._measure(group), partial(_store, labels))

    def _rates(self) -> dict[int, float | None]:
        """By the id of each parameter that an optimizer holds. A rate that is a tensor is not fetched."""
        groups = (group for each, _ in self._context.updaters.items() for group in each.param_groups)
        return {
            id(each): float(rate) if isinstance(rate := group.get("lr"), int | float) else None
            for group in groups
            for each in group["params"]
        }

    def _in_no_optimizer(self, step: Pass, owned: Container[int]) -> tuple[Named, set[str]]:
        """With the names of those whose model only serves, as a teacher or a perceptual loss does.

        Something else may yet move them: an update by hand, or an optimizer that keeps master copies.
        """
        left_out: dict[str, torch.Tensor] = {}
        resting: set[str] = set()
        for module, root in self._context.roots.items():
            if root in (step.taught or step.models):
                parameters = self._context.parameters([root])
                free = {name: each for name, each in parameters if id(each) not in owned}
                left_out |= free
                if len(free) == len(parameters) and not getattr(module, "training", True):
                    resting.update(free)
        return [(name, each) for name, each in left_out.items() if self._is_ours(each)], resting

    def _is_ours(self, parameter: torch.Tensor) -> bool:
        """Of replicas, the first rank's stands for all."""
        return parameter.requires_grad and not self._context.models.replicas.is_copy(parameter)

    def _row(self, name: str, parameter: torch.Tensor, before: torch.Tensor | None) -> _Row | None:
        if not parameter.is_leaf or parameter.grad is None or (after := self._sample(parameter)) is None:
            return None
        owned, before = before is not None, after if before is None else before
        gradient = self._sample(parameter.grad)
        # A sparse gradient may miss the sample, so it counts only if it has moved it.
        return _Row(name, parameter, owned, before, after, after - before if gradient is None else gradient)

    def _measure(self, rows: list[_Row]) -> torch.Tensor:
        """For each, a `Movement`'s `change`, `size`, `pushed` and `still`."""
        before, after = torch.stack([row.before for row in rows]), torch.stack([row.after for row in rows])
        unknown = torch.full_like(rows[0].after, torch.nan)
        last = torch.stack([self._last_of(row.parameter, unknown) for row in rows])
        for row in rows:
            self._last.set(row.parameter, row.after)
        still = ((last == before) & (before == after)).all(1)
        pushed = (torch.stack([row.gradient for row in rows]) != 0).any(1)
        if before.element_size() < 4:
            before, after = before.float(), after.float()
        return torch.stack([(after - before).norm(dim=1), before.norm(dim=1), pushed, still], 1)

    def _last_of(self, parameter: torch.Tensor, unknown: torch.Tensor) -> torch.Tensor:
        last = self._last.get(parameter)
        alike = last is not None and (last.device, last.dtype) == (unknown.device, unknown.dtype)
        return last if last is not None and alike else unknown

    def _sample(self, tensor: torch.Tensor) -> torch.Tensor | None:
        tensor = private.local(tensor)
        if not private.is_plain(tensor) or not (size := tensor.numel()):
            return None
        if (places := self._places.get(key := (size, tensor.device))) is None:
            places = self._places[key] = upload(evidence.places(size), tensor.device)
        return tensor.take(places)


def _store(labels: list[tuple[str, bool, float | None, bool]], step: Step, rows: list[Any]) -> None:
    movements = [
        evidence.Movement(name, owned, change, size, pushed, still, rate, resting)
        for (name, owned, rate, resting), (change, size, pushed, still) in zip(labels, rows, strict=True)
    ]
    evidence.note_updates(step, movements)
