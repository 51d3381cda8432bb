"""The judgements that turn passes into steps. `docs/frameworks.md` gives them in words."""

from __future__ import annotations

from otel_ml.recording.passes import Habits, Model, Pass, Updater
from otel_ml.telemetry.step import EVAL, PREDICT, TRAIN


def ends_pass(work: Pass, model: Model, *, graph: bool, learns: bool) -> bool:
    """Whether calling `model` now is the start of something new."""
    to_training = not work.learns and (learns or (graph and not work.graph))
    if work.fed:
        # A teacher, a second view and each token of a generation all work on the batch at hand.
        fetched_ahead = work.fetches > 1 and model in work.models and not work.graph
        return fetched_ahead or (to_training and work.scored and work.resting and not work.attacked)
    if work.exhausted and not work.learns:
        return True
    if work.learns and not learns:
        return False  # A target network, between the forward and the backward pass.
    # A direct call of `forward` shows only the model's parts.
    again = model in work.models or (work.learns and work.scored and any(map(model.overlaps, work.models)))
    return to_training or bool(work.sealed) or again or (work.scored and not work.graph)


def is_certain(work: Pass, habits: Habits) -> bool:
    """Whether nothing that follows could make this pass part of a train step, or change its mode."""
    if work.graph:
        return False
    if work.scored or work.unseen or not (habits.may_update or habits.training):
        return True
    return work.fetches > 0 and (work.labelled or not work.resting)


def serves(earlier: Pass, work: Pass) -> bool:
    """Whether a pass with no backward of its own fed the backward pass of `work`."""
    if earlier.source not in (None, work.source) and earlier.exhausted and work.models:
        return False  # A whole loader went by with no backward pass.
    if earlier.unused:
        return earlier.source is not None and earlier.source is work.source  # Then it was a skipped batch.
    if earlier.learns or earlier.attacked or (earlier.graph and not work.learns):
        return True
    return not (earlier.scored or earlier.resting or earlier.fetches or earlier.shares_a_model(work.models))


def stands_apart(earlier: Pass, work: Pass, habits: Habits) -> bool:
    """Whether a pass with no graph did not feed `work`, as a teacher's or a generator's would have."""
    if earlier.graph or earlier.source is not None or not any(m.trainable() for m in earlier.models[:1]):
        return False
    if earlier.is_dwarfed_by(work):
        return True  # An agent acted on an observation or a few.
    # Samples were drawn to be looked at: before the batch was fetched, and not from the start.
    known = habits.verdicts.get(earlier.site) == TRAIN
    return work.fetches > 0 and earlier.models[0].updater is not None and not known


def is_view(earlier: Pass, work: Pass) -> bool:
    """Whether one loss may compare the two, as it does a triplet's anchor and its positive."""
    if earlier.scored or earlier.unused or earlier.source is not None or work.source is not None:
        return False
    return earlier.learns == work.learns and earlier.shares_a_model(work.models)


def is_attack(work: Pass, habits: Habits, *, marked: bool) -> bool:
    """Whether a backward pass now is for the input's gradient alone, so that no update will follow."""
    if not work.tracks_input or work.learns or habits.tracks_input:
        return False
    if not habits.may_update:
        return not marked and may_only_look(work, habits)
    return work.resting and habits.driven(work) and all(each.updates for each in habits.updaters.copy())


def may_only_look(work: Pass, habits: Habits) -> bool:
    """A model in evaluation mode, and nothing to train it: its gradients may be for a saliency map."""
    return not (work.learns or habits.may_update or habits.by_hand)


def inference_mode(work: Pass, habits: Habits, *, amid_training: bool) -> str:
    """Evaluation has a loss, or labels beside a model in training, or is followed by more training."""
    labelled = work.labelled or (work.unseen and work.parts > 1)
    if work.scored or (labelled and (habits.expects_training or work.site in habits.scoring_sites)):
        return EVAL
    if work.sealed is not None and work.sealed in (EVAL, PREDICT):
        return work.sealed
    if amid_training and (work.resting or not work.fetches):
        return EVAL
    # The last evaluation is like those before it. If they had a loss, this only shares their code.
    as_before = habits.verdicts.get(work.site) == EVAL and work.site not in habits.scoring_sites
    return EVAL if as_before else PREDICT


def takes_turns(updater: Updater, done: Pass, work: Pass) -> bool:
    """Whether this update completes the step `done`, as a GAN's second optimizer does.

    The doubt is whether the program has moved on instead: to the next model, or to another optimizer.
    """
    before = done.updaters
    if updater in before or any(updater in other.follows for other in before):
        return False
    if any(other in updater.follows for other in before):
        return True
    if updater.born > done.updated_at or done.exhausted:
        return not work.trains
    if not work.trains or (done.fed and not work.fetches):
        return True  # The same gradients, or the same batch.
    if all(other.updates == 1 for other in before):
        return True  # From the very start.
    apart = all(updater.parameters.isdisjoint(other.parameters) for other in before)
    return apart and work.shares_a_model(done.models)
