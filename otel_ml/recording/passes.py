"""What an adapter sees of a loop: batches, models, optimizers, and the passes that steps are made of."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

from otel_ml.telemetry.stamps import now
from otel_ml.telemetry.step import Step

if TYPE_CHECKING:
    from otel_ml.recording.catalog import Look

UNNAMED = ""  # In a step's `criteria`, a loss that came from no loss module.


class Metric(str):
    """In a step's `criteria`, the name of a loss module that training was not seen to use."""


class Source:
    """One run through a data loader."""

    def __init__(self, iterator: object, batch_size: int | None) -> None:
        self.iterator = weakref.ref(iterator)
        self.batch_size = batch_size
        self.exhausted = False
        self.remembered = False  # What is being told about it is from a time when it was live.
        self.trains = False  # One of its batches has had a backward pass.

    @property
    def live(self) -> bool:
        return self.remembered or (not self.exhausted and self.iterator() is not None)

    @property
    def abandoned(self) -> bool:
        """A loop over it was left, so its last batch may not be what the next model call works on."""
        return self.trains and self.iterator() is None and not self.remembered


class Updater:
    """An optimizer."""

    def __init__(self, born: int) -> None:
        self.born = born
        self.alive = True
        self.updates = 0
        self.parameters: frozenset[int] = frozenset()
        self.follows: weakref.WeakSet[Updater] = weakref.WeakSet()  # Those that it takes turns after.


class Model(ABC):
    """A model that the program calls. It must not keep the framework's object alive."""

    updater: Updater | None = None  # The optimizer that last ended a step in which it ran.

    @abstractmethod
    def trainable(self) -> bool: ...

    def overlaps(self, other: Model) -> bool:
        """Whether they are the same, or one is a part or a wrapper of the other."""
        return self is other

    @abstractmethod
    def read_weights(self, step: Step, look: Look) -> None: ...


class Pass(Step):
    """A stretch of work on one batch. What comes next decides which step it is, or is part of."""

    source: Source | None = None
    fetches = 0
    parts = 0  # How many things the batch holds.
    labelled = False  # More of them than the model was given.
    tokens = 0

    models: tuple[Model, ...] = ()
    taught: tuple[Model, ...] = ()  # Those that can get gradients from it, unlike a teacher.
    site: Hashable = None  # Where in the program its first model was called.
    graph = False  # Gradients were being tracked,
    learns = False  # and the model was in training mode.
    resting = False  # A model that is being trained was called in evaluation mode.
    scored = False  # A loss was computed.
    has_whole_loss = False  # Its model returned that, so no other loss is a term of it.
    sealed: str | None = None  # The mode of the component that it began in, once that has returned.
    unseen = False  # It is inference by a model whose calls cannot be seen.
    tracks_input = False  # Its first model's input needs a gradient,
    attacked = False  # and that was taken, as in adversarial training.
    tag: object = None  # By which an adapter knows its loss again,
    graph_ends: int | None = None  # or the place where its graph ends,
    unused = False  # to find that the next backward pass does not reach it.
    trains = False  # It has a backward pass.
    moved: Callable[[], bool] | None = None  # Whether the weights have changed since that backward pass.
    gradients_read = False
    cleared = False  # Its gradients were thrown away, before any optimizer was known to train its models.
    scale: Any = None  # The loss scaler's factor, while it is in the gradients.

    updaters: tuple[Updater, ...] = ()
    updated_at = 0

    # The time between two passes goes to one of them, but only once it is known what they are.
    since: int | None = None
    until: int | None = None

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.stamps = []
        self.sizes: list[tuple[bool, int]] = []  # Of each micro-batch, and whether it was fetched for it.

    @property
    def fed(self) -> bool:
        """It has its own batch from a loop that is still going, so all until the next batch belongs to it."""
        return self.source is not None and self.source.live

    @property
    def worked(self) -> bool:
        return bool(self.models) or self.scored or self.unseen

    @property
    def size_is_sure(self) -> bool:
        """A loader's word is taken for a full batch. A program that fetches ahead may not use the last."""
        return self.source is not None and self.fed and self.sizes[-1:] == [(True, self.source.batch_size)]

    def given(self, size: int | None) -> None:
        """The batch size that its model's input suggests."""
        if size is None or len(self.sizes) > 1:
            return
        if not self.sizes:
            self.sizes = [(False, size)]
        elif self.source is not None and (size == self.source.batch_size or self.source.abandoned):
            self.sizes = [(True, size)]

    @property
    def exhausted(self) -> bool:
        return self.source is not None and self.source.exhausted

    @property
    def samples(self) -> int:
        """A pass that fetched nothing reuses a batch, unless none is ever fetched, or several at once."""
        if len(self.sizes) == 1:
            return self.sizes[0][1]
        fetched = [size for own, size in self.sizes if own]
        others = [size for own, size in self.sizes if not own]
        return sum(fetched) + sum(others[: max(self.fetches - len(fetched), 0)] if self.fetches else others)

    def is_dwarfed_by(self, other: Pass) -> bool:
        """Less than half, for a GAN's critic may be given two batches in one."""
        return 2 * (self.samples or 1) < other.samples

    def forget_losses(self) -> None:
        self.criteria, self.late = (), [late for late in self.late if not late.is_scalar]

    def forget_drafts(self) -> None:
        """Gradients that are cleared, or that a later micro-batch adds to, are of no use and may be large."""
        self.readings = {name: each for name, each in self.readings.items() if each.settled or each.by_hand}

    def begin_with(self, lead: Pass) -> None:
        """`lead` is what stays of passes that were undone. If this fetched no batch, it works on theirs."""
        self.absorb(lead)
        self.start, self.since = lead.start, None
        if lead.fetches and not self.fetches:
            self.source, self.fetches, self.sizes = lead.source, lead.fetches, lead.sizes

    def shares_a_model(self, models: Iterable[Model]) -> bool:
        return not set(self.models).isdisjoint(models)

    def join(self, later: Pass, *, same_batch: bool) -> None:
        self.absorb(later)
        self.end = max(self.end, later.end)
        self.models += tuple([model for model in later.models if model not in self.models])
        self.taught += tuple([model for model in later.taught if model not in self.taught])
        replaced = same_batch and not (self.fetches or self.trains) and later.sizes
        if replaced and not (self.learns and later.is_dwarfed_by(self)):
            self.sizes = []  # The pass that trains knows best, unless it only adds a boundary's few points.
        self.sizes += [each for each in later.sizes if each[0] or not (same_batch and self.sizes)]
        if later.tokens and (later.fetches or not (same_batch and self.tokens)):
            self.tokens += later.tokens
        self.fetches += later.fetches
        self.source = later.source or self.source
        self.learns |= later.learns
        self.trains |= later.trains
        self.updaters += later.updaters
        self.updated_at, self.graph_ends = later.updated_at, later.graph_ends


def joined(passes: list[Pass], *, same_batch: bool) -> Pass:
    for later in passes[1:]:
        passes[0].join(later, same_batch=same_batch)
    return passes[0]


def undone(passes: list[Pass]) -> Pass:
    """What stays of passes whose gradients were thrown away: time, batch, weights and saved values."""
    whole = joined(passes, same_batch=False)
    whole.forget_drafts()
    lead = Pass(whole.start)
    lead.end, lead.stamps = whole.end, whole.stamps
    for name, value in whole.saved.items():
        lead.save(name, value)
    lead.keep(whole.readings.values())
    for span in whole.live:
        lead.go_live(span)
    lead.late = [late for late in whole.late if not late.is_scalar]
    lead.source, lead.fetches, lead.sizes = whole.source, min(whole.fetches, 1), whole.sizes[-1:]
    return lead


class Habits:
    """What has been learnt about the program, for all its threads."""

    def __init__(self) -> None:
        self.updaters: set[Updater] = set()
        self.unseen_updaters = False  # Some optimizer was made before we looked.
        self.last_updater: Updater | None = None
        self.by_hand = False  # The weights are being changed with no optimizer.
        self.blind = False  # The latest backward pass came from no model that was seen to run.
        self.training: tuple[Model, ...] = ()  # The models of the latest backward passes.
        self.micro_batches = 1
        self.views: int | None = None  # Further calls of the model for each loss, if always as many.
        self.learns = False  # The latest update was of a model in training mode.
        self.tracks_input = False  # An update has followed a pass whose input needed a gradient.
        self.verdicts: dict[Hashable, str] = {}  # What the last pass from each site turned out to be.
        self.scoring_sites: set[Hashable] = set()  # Those at which evaluation has had a loss.

    def add_updater(self, *, seen_born: bool) -> Updater:
        updater = Updater(now() if seen_born else 0)
        self.updaters.add(updater)
        return updater

    def remove_updater(self, updater: Updater) -> None:
        updater.alive = False
        self.updaters.discard(updater)

    @property
    def may_update(self) -> bool:
        return bool(self.updaters) or self.unseen_updaters

    @property
    def may_take_turns(self) -> bool:
        return len(self.updaters) > 1 or self.unseen_updaters

    @property
    def trained(self) -> bool:
        return bool(self.training) or self.blind

    @property
    def expects_training(self) -> bool:
        """The program has an optimizer or has trained, unlike one that only serves a model."""
        return self.may_update or self.trained

    def was_driven(self, work: Pass) -> bool:
        """As `driven`, but also once the optimizer is gone, as it is when `main` has returned."""
        return any(model.updater for model in work.models) if work.models else self.last_updater is not None

    def driven(self, work: Pass) -> bool:
        """Whether an optimizer is known to be what trains this pass's models."""
        for model in work.models:
            if model.updater is not None and model.updater.alive:
                return True
        return not work.models and self.last_updater is not None and self.last_updater.alive
