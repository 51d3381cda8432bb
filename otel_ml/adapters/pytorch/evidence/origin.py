"""Say where a run's first NaN or Inf came from."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from otel_ml.adapters.pytorch import devices, graphs, private
from otel_ml.adapters.pytorch.evidence import culprit
from otel_ml.adapters.pytorch.evidence.culprit import Cause, Culprit, Health, health
from otel_ml.adapters.pytorch.evidence.layers import Call, Calls
from otel_ml.adapters.pytorch.models import ByIdentity, Named
from otel_ml.recording.loop import Loop
from otel_ml.recording.passes import Model, Pass
from otel_ml.store.notes import ORIGIN
from otel_ml.telemetry.step import GRADIENT_PREFIX, TRAIN, Step
from otel_ml.tensors._torch_private import unobserved

if TYPE_CHECKING:
    from otel_ml.adapters.pytorch.context import Context

Origin = dict[str, Any]

_INPUT = {"where": "input", "subject": "input"}
_MOST_NODES = 100_000
_SMALL = 2**16  # Values.


class Origins:
    """Each model is examined once in training and once outside it. All that follows is a consequence."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.asked_for = context.run.recorder.options.settings.find_origin
        self._trained: weakref.WeakSet[Any] = weakref.WeakSet()
        self._evaluated: weakref.WeakSet[Any] = weakref.WeakSet()
        self._versions: ByIdentity[int] = ByIdentity()
        self._sentinels: weakref.WeakKeyDictionary[Model, Any] = weakref.WeakKeyDictionary()
        # The version of each model's weights, when they were last known to be left finite by an update.
        self._sound_at: weakref.WeakKeyDictionary[Model, int] = weakref.WeakKeyDictionary()
        self._unused: tuple[Pass, int, Origin] | None = None  # A bad loss's pass, step and origin.

    def remember_versions(self, parameters: Iterable[torch.Tensor]) -> None:
        """An optimizer changes each equally often, so one that the program has written to stands out."""
        for each in parameters:
            self._versions.set(each, private.version(each))

    def gradients_are_finite(self, models: Iterable[Any]) -> None:
        """So the coming update will spoil nothing."""
        for model in models:
            self._sound_at[model] = _version(model) + 1

    def after_update(self, step: Pass, parameters: list[torch.Tensor]) -> None:
        """Of a summarised step. An optimizer with no state keeps no trace of a bad gradient."""
        has_state = any(optimizer.state for optimizer, _ in self._context.updaters.items())
        if has_state or not all(map(devices.on_host, parameters)):
            return
        if any(health(each)[0] is Health.SPOILT for each in parameters):
            self.in_gradients(step)
        else:
            self._sound_at.update({model: _version(model) for model in step.models})

    def has_examined(self, model: Model) -> bool:
        return model in self._trained

    def in_loss(self, loop: Loop, work: Pass, losses: list[torch.Tensor]) -> None:
        """One of these is not finite, and its graph is still alive."""
        if not self._is_news(work, self._trained):
            return
        with unobserved():
            loss = next((each for each in losses if health(each)[0] is not Health.FINITE), losses[0])
            origin = self._in_weights(work) or self._in_graph(work, loss)
        if origin.get("ago") and loop.done is not None:  # Another optimizer's turn in this very step, maybe.
            loop.done.note(ORIGIN, **origin | {"ago": 0})
        else:
            work.note(ORIGIN, **{"ago": 0} | origin)

    def in_loss_module(self, loop: Loop, work: Pass, name: str, loss: torch.Tensor) -> None:
        """It has returned this in training. A program that checks for NaN never lets it reach `backward`."""
        if self._unused is None and not any(map(self.has_examined, work.models)):
            with unobserved():
                origin = self._in_weights(work) or self._in_graph(work, loss)
            if origin["where"] == "loss":
                origin["subject"] = name  # Its call is not in the trail yet.
            run = self._context.run
            marked, lane = run.current(), run.recorder.lane(TRAIN)
            self._unused = work, marked.number if marked else lane.upcoming + (loop.done is not None), origin

    def settle_unused(self, backward: Pass | None = None) -> None:
        """If its own pass goes on to `backward`, the loss that is given there decides."""
        if self._unused is not None:
            (work, step, origin), self._unused = self._unused, None
            if work is not backward and self._is_news(work, self._trained):
                self._context.run.recorder.note(ORIGIN, {"ago": 0} | origin, TRAIN, step)

    def in_evaluation(self, work: Pass) -> None:
        """Its loss is not finite, and there is no graph."""
        if any(map(self.has_examined, work.models)) or not self._is_news(work, self._evaluated):
            return
        with unobserved():
            origin = self._in_weights(work) or self._in_constants(work) or self._in_batch()
        if origin and origin.get("ago") and self._is_news(work, self._trained):
            self._note_on_last_update(origin)
        elif origin:
            work.note(ORIGIN, **origin | {"ago": 0})

    def in_gradients(self, work: Pass) -> None:
        """They may not be finite, and nothing has clipped or applied them yet."""
        if work.scaled or any(map(self.has_examined, work.models)):
            return
        with unobserved():
            pairs = [(name, each) for name, each in self._parameters(work) if each.grad is not None]
            bad = [pair for pair in pairs if health(pair[1].grad)[0] is not Health.FINITE]  # type: ignore[arg-type]
            if bad and self._is_news(work, self._trained):
                name, parameter = self._nearest_the_loss(bad)
                if self._had_bad_input(parameter, parameter.grad, bad):
                    work.note(ORIGIN, ago=0, **self._in_batch() or _INPUT)
                else:
                    work.note(ORIGIN, ago=0, **_gradient(name, bad), **_counts(parameter.grad))

    def in_last_update(self) -> None:
        """The run is ending, so no later loss will show what that update did to the weights."""
        for _, model in self._context.roots.items():
            if model.updater is None or self.has_examined(model):
                continue
            parameters = [
                (name, each)
                for name, each in self._context.parameters([model])
                if each.requires_grad and devices.on_host(each)
            ]
            with unobserved():
                if bad := [pair for pair in parameters if _is_spoilt(*pair)]:
                    name, parameter = self._nearest_the_loss(bad)
                    if self._came_by_gradient(parameter, parameters):
                        self._trained.add(model)
                        self._note_on_last_update(_gradient(name, bad))

    def _note_on_last_update(self, origin: Origin) -> None:
        recorder, loop = self._context.run.recorder, self._context.loop()
        last = recorder.lane(TRAIN).upcoming - (loop is None or loop.done is None)
        recorder.note(ORIGIN, origin | {"ago": 0}, TRAIN, max(last, 0))

    def watch_from_afar(self, work: Pass) -> None:
        """Without waiting for an accelerator, only the step can be told.

        A NaN in a backward pass reaches every layer before it, so one small gradient of the first will do.
        """
        models = work.taught or work.models
        if work.scaled or not models or self.has_examined(model := models[0]):
            return
        if model not in self._sentinels:
            small = (each for _, each in self._context.parameters([model]) if each.numel() <= _SMALL)
            first = next((each for each in small if each.is_leaf and each.grad is not None), None)
            self._sentinels[model] = first if first is None else weakref.ref(first)
        sentinel = (reference := self._sentinels[model]) and reference()
        if sentinel is not None and sentinel.grad is not None and not devices.on_host(sentinel):
            gradient = private.local(sentinel.grad.detach())
            if private.is_plain(gradient):
                total = gradient.sum(dtype=torch.float32)
                self._context.devices.read_scalar(work, total, partial(self._arrived, model))

    def _arrived(self, model: Model, step: Step, total: float) -> None:
        if not (math.isfinite(total) or self.has_examined(model)):
            self._trained.add(model)
            step.note(ORIGIN, ago=0, where="unknown")

    def _is_news(self, work: Pass, told: weakref.WeakSet[Any]) -> bool:
        models: tuple[Model | Origins, ...] = work.models or (self,)
        is_news = not any(each in told for each in models)
        told.update(models)
        return is_news

    def _parameters(self, work: Pass) -> Named:
        context = self._context
        optimizers = () if work.models else (optimizer for optimizer, _ in context.updaters.items())
        named = context.parameters(work.models) + [
            n for o in optimizers for n in context.models.optimized_by(o)
        ]
        return [(name, each) for name, each in named if each.is_leaf]

    def _in_weights(self, work: Pass) -> Origin | None:
        """Looking at every gradient on every step would cost too much. A bad one shows here a step later."""
        parameters = self._parameters(work)
        if not (bad := [pair for pair in parameters if _is_spoilt(*pair)]):
            return None
        name, parameter = self._nearest_the_loss(bad)
        if self._update_is_suspect(work) and self._came_by_gradient(parameter, parameters):
            origin = _INPUT if self._had_bad_input(parameter, parameter, bad) else _gradient(name, bad)
            return origin | {"ago": 1}
        return self._weights(work, *bad[0]) | {"others": len(bad) - 1}

    def _had_bad_input(self, weight: torch.Tensor, spoilt: torch.Tensor | None, bad: Named) -> bool:
        """A tanh or a sigmoid makes an infinite input finite, and only the first layer's gradient shows it.

        That of the weights is a product with the input, so whole columns are lost. The bias's is not.
        """
        if len(bad) != 1 or spoilt is None or not private.is_plain(spoilt) or spoilt.ndim < 2:
            return False
        if not any(weight is next(module.parameters(), None) for module, _ in self._context.roots.items()):
            return False
        lost = ~spoilt.detach().isfinite().flatten(1)
        return len(lost) > 1 and bool(lost.all(0).equal(lost.any(0)) and not lost.all())

    def _update_is_suspect(self, work: Pass) -> bool:
        habits = self._context.habits
        if work.models and all(self._sound_at.get(each) == _version(each) for each in work.models):
            return False
        return habits.by_hand or habits.was_driven(work)

    def _came_by_gradient(self, parameter: torch.Tensor, parameters: Named) -> bool:
        if not parameter.requires_grad:
            return False
        states = (each.state.get(parameter, {}) for each, _ in self._context.updaters.items())
        tensors = [each for state in states for each in state.values() if isinstance(each, torch.Tensor)]
        if moments := [each for each in tensors if each.shape == parameter.shape and each.ndim]:
            return any(health(each)[0] is not Health.FINITE for each in moments)
        others = [self._writes(each) for _, each in parameters if each is not parameter]
        return not any(others) or self._writes(parameter) <= max(others)

    def _writes(self, parameter: torch.Tensor) -> int:
        known = self._versions.get(parameter)
        return 0 if known is None else private.version(parameter) - known

    def _nearest_the_loss(self, bad: Named) -> tuple[str, torch.Tensor]:
        """A bad gradient spoils those of all the layers before it."""
        calls = enumerate(Calls(self._context, 0).all)
        order = {id(each): index for index, call in calls for each in call.module.parameters(recurse=False)}
        ran = [pair for pair in bad if id(pair[1]) in order]
        if not ran:  # Compiled layers are not seen to run, so take them in the order of their making.
            layer = bad[-1][0].rpartition(".")[0]
            return next(pair for pair in bad if pair[0].rpartition(".")[0] == layer)
        return max(ran, key=lambda pair: order[id(pair[1])])

    def _weights(self, work: Pass, name: str, tensor: torch.Tensor) -> Origin:
        owner = next((path for path, _, each in self._tensors(work) if each is tensor), name)
        return {"where": "weights", "subject": owner, "tensor": name, **_counts(tensor)}

    def _tensors(self, work: Pass) -> list[tuple[str, str, torch.Tensor]]:
        """The parameters and buffers of its models, each after its module's name and its own."""
        models = self._context.models
        wholes = [models.whole(module) for module, root in self._context.roots.items() if root in work.models]
        return [
            (names[id(layer)], f"{names[id(layer)]}.{name}", each)
            for whole, names in zip(wholes, map(models.layer_names, wholes), strict=True)
            for layer in whole.modules()
            for name, each in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        ]

    def _in_constants(self, work: Pass) -> Origin | None:
        """A batch norm in training spoils its own statistics, with what it is given."""
        for _, name, tensor in self._tensors(work):
            if health(tensor)[0] is Health.SPOILT and not (work.learns and ".running_" in name):
                return self._weights(work, name, tensor)
        return None

    def _batch(self) -> list[torch.Tensor | None]:
        """None for each part that the program has let go of."""
        return [reference() for reference in self._context.nesting.batch]

    def _in_batch(self) -> Origin | None:
        bad = next((each for each in self._batch() if each is not None and culprit.is_bad_data(each)), None)
        return None if bad is None else _INPUT | _counts(bad)

    def _in_graph(self, work: Pass, loss: torch.Tensor) -> Origin:
        found, in_batch = culprit.find(loss), self._in_batch()
        # A model may take NaN for a missing value, so a known culprit stands over the batch.
        if in_batch and (found is None or found.cause is not Cause.OPERATION):
            return in_batch | {"batch_finite": False}
        if found is None:
            return {"where": "unknown"}
        origin = self._place(work, found, min(map(private.node_number, graphs.nodes([loss], _MOST_NODES))))
        if origin["where"] == "input":
            return origin | _counts(found.tensor) | {"batch_finite": False}
        if (batch := self._batch()) and all(each is not None for each in batch):
            origin["batch_finite"] = not in_batch
        return _counts(found.tensor) | {key: value for key, value in origin.items() if value is not None}

    def _place(self, work: Pass, found: Culprit, first: int) -> Origin:
        calls = Calls(self._context, first)
        around = [
            call for call in calls.around(found.number) if found.since is None or call.start <= found.since
        ]
        inner, before = next(iter(around), None), calls.layer_before(found.number)
        was_given = found.cause is Cause.CONSTANT and found.tensor is not None and found.tensor.ndim > 0
        if (was_given or found.cause is Cause.UNSAVED) and (constant := self._in_constants(work)):
            return constant
        if found.since is not None and before is not None:
            return {"where": "module", "subject": inner.name if inner else before.model}
        among_layers = before is not None and next(calls.layers_after(found.number), None) is not None
        if (inner is None or inner.model is None) and not among_layers:
            if was_given or (found.cause is Cause.UNSAVED and found.operation == "Sub"):
                return dict(_INPUT)  # The targets.
            return {"where": "loss", "subject": inner.name if inner else "loss", "operation": found.operation}
        if was_given and inner is not None and inner.has_weights and inner.start == first:
            return self._before_the_graph(calls, around, first)
        origin = {"where": "module", "operation": found.operation}
        if before is not None and (inner is None or before.start >= inner.start):
            origin["after"] = before.name
        return origin | {"subject": inner.name if inner else before and before.model}

    def _before_the_graph(self, calls: Calls, around: list[Call], first: int) -> Origin:
        """The first layer that learns was given it, by code that autograd does not follow."""
        batch = self._batch()
        if not batch or any(each is None for each in batch):
            return dict(_INPUT)
        earlier = [call for call in calls.all if call.end == first and call.model is not None]
        own = [call for call in earlier if not type(call.module).__module__.startswith("torch.")]
        frozen = [call for call in earlier if call.has_weights]
        return {"where": "module", "subject": (own or frozen[::-1] or around[1:] or around)[0].name}


def is_bad_loss(output: Any) -> bool:
    """As far as can be told for nothing."""
    if type(output) is not torch.Tensor or output.ndim or not devices.on_host(output):
        return False
    return (
        not private.is_transformed(output) and output.is_floating_point() and not math.isfinite(output.item())
    )


def _is_spoilt(name: str, parameter: torch.Tensor) -> bool:
    """One that is no layer's weight or bias may forbid something by -inf, as a CRF's transitions do."""
    state = health(parameter)[0]
    is_a_layers = parameter.requires_grad and any(
        map(name.rpartition(".")[2].__contains__, ("weight", "bias"))
    )
    return state is Health.SPOILT or (state is Health.MASKED and is_a_layers)


def _version(model: Any) -> int:
    """Another framework's model has none."""
    return int(model.version()) if hasattr(model, "version") else 0


def _gradient(name: str, bad: Named) -> Origin:
    return {"where": "gradient", "subject": GRADIENT_PREFIX + name, "others": len(bad) - 1}


def _counts(tensor: torch.Tensor | None) -> Origin:
    if tensor is None or not private.is_plain(tensor := private.local(tensor.detach())):
        return {}
    return {"nan": int(tensor.isnan().sum()), "inf": int(tensor.isinf().sum()), "size": tensor.numel()}
