"""Find the steps of a loop that nobody marked, from what an adapter sees.

This gathers the program's calls into passes, and moves those between the places that `places.py` describes.
`filing.py` makes steps of them.
"""

from __future__ import annotations

from collections.abc import Hashable

from otel_ml.recording import verdicts
from otel_ml.recording.components.steps import adopt_pass
from otel_ml.recording.filing import Filing
from otel_ml.recording.passes import Model, Pass, Source, Updater, joined, undone
from otel_ml.telemetry.rows import Alike
from otel_ml.telemetry.stamps import BACKWARD, CHECKPOINT, DATA, FORWARD, OPTIMIZER, PAUSE
from otel_ml.telemetry.step import TRAIN

MAX_UNDECIDED = 1024  # Passes that may wait for a verdict,
MAX_UNDECIDED_NS = 60 * 10**9  # and for how long.
_MOVES_BY_HAND = 3  # Sharpness-aware training moves the weights once within a step; nobody moves them thrice.
_MAX_ZIPPED = 8  # Loaders whose batches go in together.


class Loop(Filing):
    """One thread's loop; or, with a `host`, what happens inside one step that is marked by hand."""

    # What the adapter reports. Each phase is announced first, and stamped after.

    def wait_begins(self, code: int, at: int, source: Source | None = None) -> None:
        """For a batch from `source`, a loader that starts, or a checkpoint."""
        self.waits_for, self.waits_since, self.waits_on = code, at, source
        if source is not None and self.recorder.nesting is not None and self._host is None:
            self.recorder.nesting.enter_loop(self)

    def opened(self, start: int, end: int) -> None:
        """A run through a loader began."""
        work = self.work
        if work is not None and work.fetches and not (work.worked or work.has_values or self.habits.trained):
            self.work = self.latest = None  # Before any training, a batch was fetched only to be looked at.
        self.fetched(start, end, None)

    def fetched(
        self, start: int, end: int, source: Source | None, code: int = DATA, size: int | None = None
    ) -> Pass:
        """A batch arrived; or with no source, time went into getting ready for one."""
        work = self.work
        if work is None or (work.worked and not self.updating):
            work = self._begin(start, source)
        self.stamp(work, code, start, end)
        if self.ahead is not None:
            work.take_values(self.ahead)
            self.ahead = None
        if source is not None:
            # Batches from several loaders go in together. Of those from one, only the last is at hand.
            zipped = work.fed and work.source is not source and len(work.sizes) < _MAX_ZIPPED
            work.sizes = (work.sizes if zipped else []) + ([] if size is None else [(True, size)])
            work.fetches = work.fetches + 1 if work.source is source else 1
            work.source = source
        return work

    def exhausted(self, start: int, end: int, source: Source) -> None:
        source.exhausted, self.waits_for = True, 0
        if self.ahead is not None:
            self.recorder.salvage(self.ahead)
            self.ahead = None
        latest = self.latest
        if latest is None:
            return
        if latest is self.work and not (latest.worked or latest.since or latest.has_values or self._host):
            self.work = self.latest = None  # The data was only looked through, before any training.
        else:
            self.stamp(latest, DATA, start, end)

    def forward(
        self, at: int, model: Model, *, graph: bool, training: bool, site: Hashable, anew: bool = False
    ) -> Pass:
        """With `anew`, the adapter knows that this call is on another batch than the last."""
        learns = graph and training
        work = self.work
        if work is None or (
            work.models
            and not self.updating
            and (anew or verdicts.ends_pass(work, model, graph=graph, learns=learns))
        ):
            ahead = work if work is not None and work.fed and not graph else None
            work = self._begin(at, None, wary=graph)
            if ahead is not None:
                work.source, work.fetches, work.parts = ahead.source, ahead.fetches - 1, ahead.parts
        if not work.models:
            work.site, work.unseen = site, False
            if self.recorder.nesting is not None and self._host is None and (learns or work.fed):
                self.recorder.nesting.enter_loop(self)
        self.waits_for = FORWARD
        if model not in work.models:
            work.models += (model,)
        if graph and model not in work.taught and model.trainable():
            work.taught += (model,)
        work.graph |= graph
        work.learns |= learns
        if not (training or work.learns or work.resting):
            work.resting = model in self.habits.training or any(map(model.overlaps, self.habits.training))
        return work

    def scores_unseen(self, at: int) -> Pass | None:
        """A loss is computed without gradients, in a program whose model is never seen to run."""
        work, latest = self.work, self.latest
        if self.updating or (latest is not None and latest.fed and latest.source.trains):  # type: ignore[union-attr]
            return None  # It is only to be logged.
        if work is None or not work.fed:
            work = self._begin(at, None)
        work.unseen = True
        return work

    def backward(self, at: int) -> Pass:
        if (over := self.work) is not None and over.unseen and over.scored:
            self.work = None  # Nothing was seen of the forward pass that followed it.
            self._retire(over, wary=False)
        before = self.pending[-1] if self.pending else self.done
        work, self.waits_for = self.work or self._begin(at, None), BACKWARD
        if self.habits.views != 0:
            views = sum(verdicts.is_view(each, work) for each in self._held)
            self.habits.views = views if self.habits.views in (None, views) else 0
        if self._held:
            work = self._claim_held(work)
        if not work.models and before is not None and not work.fetches:
            work.models, work.taught = before.models, before.taught  # The same graph again.
        self.habits.blind = not work.models
        self._close_gap(work)
        work.trains = True
        if work.source is not None:
            work.source.trains = True
        self.work, self.latest = None, work
        self.pending.append(work)
        taught = work.taught or work.models
        if taught != self.habits.training and not all(model in self.habits.training for model in taught):
            partners = before.taught if before is not None and work.shares_a_model(before.taught) else ()
            self.habits.training = (*taught, *partners)
        return work

    def update_begins(self, at: int) -> Pass:
        """Returns the pass whose gradients the optimizer is about to use."""
        if not self.pending and self.work is None:
            self._begin(at, None)
        elif len(self.pending) > 1:
            self._undo_cleared()
        self.updating, self.update_starts = True, at
        return self.pending[-1] if self.pending else self.work  # type: ignore[return-value]

    def update_ends(self, at: int, updater: Updater) -> Pass:
        self.updating = False
        habits, passes, work = self.habits, self.pending, self.work
        closure = bool(passes) and passes[-1].end > self.update_starts
        habits.tracks_input |= bool(passes) and passes[-1].tracks_input
        habits.micro_batches = 1 if closure else max(len(passes), 1)
        if work is not None and passes and work.models and not verdicts.serves(work, passes[-1]):
            work.until = self.update_starts
            self._resolve_held(amid_training=True)
            self._emit_inference(work, amid_training=True)
        elif work is not None:
            passes.append(self._claim_held(work))
            self._close_gap(passes[-1])
        if self._held:
            self._resolve_held(amid_training=True)
        step = (
            passes[0]
            if len(passes) == 1
            else joined(passes or [Pass(self.update_starts)], same_batch=closure)
        )
        self.pending, self.work, self._moves = [], None, 0
        self.latest = step
        self.stamp(step, OPTIMIZER, self.update_starts, at)
        step.updaters, step.updated_at = (updater,), at
        resumed = not updater.updates and any(model.updater is not None for model in step.models)
        for model in step.models:
            model.updater = updater

        done = self.done
        if done is not None and verdicts.takes_turns(updater, done, step):
            if step.trains and not updater.follows:
                done.note("training", shared=True)
            updater.follows.update(done.updaters)
            done.join(step, same_batch=True)
        else:
            if not updater.updates and (done is not None or self.recorder.last is not None):
                step.note("training", resumed=resumed)  # Diagnosis starts afresh.
            if done is not None:
                self._emit(done, TRAIN)
            self.done = done = step
            self.boundaries += 1
        updater.updates += 1
        habits.last_updater, habits.by_hand, habits.learns = updater, False, done.learns
        self.latest = done
        return done

    def repeated(self, steps: Alike) -> None:
        """More steps followed the one that was just updated, all like it. Another is to follow them."""
        done, count = self.done, len(steps.starts)
        assert done is not None
        done.end = steps.starts[0]
        self._emit_done()
        self.recorder.finish_alike(TRAIN, steps)
        self.boundaries += count
        done.updaters[0].updates += count
        self.latest = Pass(steps.ends[-1])  # Where the next begins.

    def gradients_cleared(self) -> bool:
        """Undo the pending passes, unless they were followed by an update by hand."""
        self._note_movement()
        if self._moves or self.habits.by_hand:
            return False
        if not self.habits.driven(self.pending[-1]):
            self.pending[-1].cleared = True  # They are steps if no update ever comes.
            return False
        work = self.work
        if work is not None and work.fetches and self._emit_measurements():
            return True
        lead = undone(self.pending)
        self.pending = []
        if work is None:
            self.work = self.latest = lead
        elif work.learns or not work.worked:
            work.begin_with(lead)
        return True

    @property
    def is_attack(self) -> bool:
        work = self.work
        return work is not None and verdicts.is_attack(work, self.habits, marked=self._host is not None)

    def attacked(self) -> None:
        """The gradient of the input was taken. The losses so far were only for that."""
        if (work := self.work) is not None:
            work.attacked = True
            if not work.learns:
                work.forget_losses()

    def doubtful(self) -> list[Pass]:
        """Held passes that the next backward pass would claim. An adapter can tell whether it should."""
        if not self._held:
            return []
        return [each for each in self._held if each.tag is not None or each.graph_ends is not None]

    def optimizer_made(self) -> None:
        """A new training starts: what came before is no part of its first step."""
        if self.updating or self._host is not None or self.latest is None:
            return
        if self.pending:
            self._moves = _MOVES_BY_HAND  # They are steps of their own, unless this optimizer is next to act.
        else:
            self.flush()

    def stamp(self, work: Pass, code: int, start: int, end: int) -> None:
        self.waits_for = 0
        if self._between is not None and work is self.latest:
            work.absorb(self._between)
            self._between = None
        work.stamp(code, start, end)
        if work is self.latest:
            work.end = end

    def aside(self, code: int, start: int, end: int) -> None:
        """A checkpoint, or a phase that is marked by hand, outside any step that is."""
        latest, self.waits_for = self.latest, 0
        if latest is not None and latest.end > start:  # It was put around work that we saw.
            latest.start = min(latest.start, max(start, latest.since or start))
        elif latest is None or not self._continues(latest, code):
            self._between = self._between or Pass(start)
            self._between.stamp(code, start, end)
            self._between.end = end
            return
        elif latest.exhausted:
            latest.stamp(PAUSE, latest.end, start)  # The loop is over; what came since is not its time.
        self.stamp(latest, code, start, end)

    # Ends

    def flush(self) -> None:
        """The loop is over: decide everything that is undecided."""
        work, between, latest = self.work, self._between, self.latest
        self._between = None
        if between is not None and latest is not None:
            latest.stamp(PAUSE, latest.end, between.start)
            latest.absorb(between)
            latest.end = between.end
        elif between is not None:
            self._discard(between)
        if work is not None and work.error and (work.learns or (not work.models and self.habits.training)):
            self.backward(work.end)
        elif work is not None and work.worked:
            work = self._with_views(work)
            self._held.append(work)
        elif work is not None:
            self._discard(work)
        self.work = self.latest = None
        self.updating = False
        if self.pending and self._only_looked():
            self._emit_looks()
        unused = self.pending and self.habits.was_driven(self.pending[-1]) and not self._moves
        if unused and not self._emit_measurements():
            self._emit_done()
            unfinished = joined(self.pending, same_batch=False)
            self.pending = [unfinished] if unfinished.error else []
            if not unfinished.error:
                self._discard(unfinished)  # Micro-batches that no update followed.
        self._emit_pending()
        self._resolve_held(amid_training=False)
        self._emit_done()

    def hand_over(self, mode: str) -> Pass | None:
        """A step is being marked by hand. Returns what led up to it since the last, for it to take in."""
        lead = [self._between] if self._between is not None else []
        self._between = None
        self.open_phases.clear()
        if self.work is not None and (not self.work.models or (self.work.learns and mode == TRAIN)):
            lead.insert(0, self.work)
            self.work = None
        if mode == TRAIN and self.recorder.lane(TRAIN).by_hand:
            lead = [*filter(None, [self.done]), *self.pending, *lead]
            self.done, self.pending = None, []
        self.flush()
        return joined(lead, same_batch=False) if lead else None

    def _begin(self, at: int, source: Source | None, *, wary: bool = False) -> Pass:
        """End the pass under way, and start the next. `wary` if that has a graph, which the last may feed."""
        if self.recorder.halt.due is not None and self.boundaries and self._host is None:
            self._halt_between_steps()
        work, previous, between = Pass(at), self.latest, self._between
        if between is not None:
            work.absorb(between)
            work.start, self._between = between.start, None
        if previous is not None:
            if source is not None and source is previous.source:
                previous.end = max(previous.end, work.start)  # The rest of the loop's body.
            if previous is self.work and not previous.exhausted:
                previous.until = work.start
            else:
                work.since = previous.end
        if self.recorder.last is None:
            self.recorder.look_for_providers()
        if self.recorder.nesting is not None:
            work.caller = self.recorder.nesting.calling_span()
        if self.recorder.components.in_use and self._host is None:
            adopt_pass(work, self)
        if not self.updating:
            if self.pending:
                self._check_pending()
            if self.done is not None and not self.habits.may_take_turns:
                self._emit_done()
        if self.work is not None:
            self._retire(self.work, wary)
        self.work = self.latest = work
        return work

    def _halt_between_steps(self) -> None:
        if not (self.replaying or self.updating or (self.pending and not self.habits.by_hand)):
            self.recorder.halt.now()

    def _retire(self, work: Pass, wary: bool) -> None:
        """`work` has ended with no backward pass. It is inference, or is held until that is known."""
        work, held = self._with_views(work), self._held
        if verdicts.is_certain(work, self.habits) and not (wary and not work.scored and not work.fetches):
            if not (self.pending or (held and held[-1].learns)):
                self._resolve_held(amid_training=False)
            self._emit_inference(work, amid_training=False)
            return
        held.append(work)
        if len(held) > MAX_UNDECIDED or work.end - held[0].end > MAX_UNDECIDED_NS:
            expected = self.habits.may_update or self.habits.training
            if not (work.learns and expected and work.shares_a_model(self.habits.training or work.models)):
                self._resolve_held(amid_training=False)
            elif len(held) > MAX_UNDECIDED:
                self._held = [joined(held, same_batch=True)]  # A long recurrence, most likely.

    def _with_views(self, work: Pass) -> Pass:
        """Evaluation calls a model as often for each loss as training does."""
        count = self.habits.views
        if not count or work.learns or not work.scored or len(views := self._held[-count:]) < count:
            return work
        if not all(verdicts.is_view(each, work) for each in views):
            return work
        del self._held[-count:]
        whole = joined([*views, work], same_batch=True)
        whole.scored, whole.until = True, work.until
        return whole

    def _claim_held(self, work: Pass) -> Pass:
        """Join `work` with the held passes that fed it. The rest were evaluation amid training."""
        if not self._held:
            return work
        first = len(self._held)
        while first and verdicts.serves(self._held[first - 1], work):
            first -= 1
        while first < len(self._held) and verdicts.stands_apart(self._held[first], work, self.habits):
            first += 1
        served, self._held = self._held[first:], self._held[:first]
        for each in served:
            if each.unused or each.error:
                each.sizes, each.fetches, each.criteria = [], 0, ()
            self._remember(each.site, TRAIN)
        self._resolve_held(amid_training=True)
        return joined([*served, work], same_batch=True)

    def _undo_cleared(self) -> None:
        """The first update has come, so passes whose gradients were cleared before it were no steps."""
        pending = self.pending
        for index in range(len(pending) - 1, 0, -1):
            if pending[index - 1].cleared:
                pending[index].begin_with(undone(pending[:index]))
                self.pending = pending[index:]
                return

    def _note_movement(self) -> None:
        last = self.pending[-1]
        if last.moved is not None and last.moved():
            last.moved = None
            self._moves += 1

    def _only_looked(self) -> bool:
        """Whether the latest backward pass left a model as it was, with no optimizer to come."""
        last = self.pending[-1]
        if self._host is not None or self._moves or not verdicts.may_only_look(last, self.habits):
            return False
        return len(self.pending) == 1 and bool(last.taught) and last.moved is not None and not last.moved()

    def _check_pending(self) -> None:
        """More work follows a backward pass: either gradients accumulate, or the update was done by hand."""
        habits, last = self.habits, self.pending[-1]
        if self._only_looked():
            self._emit_looks()
            return
        self._note_movement()
        last.moved = None
        overflow = len(self.pending) > MAX_UNDECIDED
        if not habits.may_update or self._moves >= _MOVES_BY_HAND or (self._moves and habits.by_hand):
            habits.by_hand = True
            self._emit_pending()
        elif overflow and not habits.driven(last):
            self._emit_pending()
        elif overflow:
            self.pending = [joined(self.pending, same_batch=False)]
        elif not self._moves and len(self.pending) > 2:
            self.pending[-2].forget_drafts()

    def _continues(self, latest: Pass, code: int) -> bool:
        """Whether a phase that follows `latest` is the rest of it."""
        training = latest.learns or latest.trains or bool(latest.updaters)
        if latest is self.work and (training or not latest.models):
            return True
        return training if code == CHECKPOINT else latest.fed
