"""How a pass leaves its loop: as a step of some mode, as part of a marked step, or as no step at all."""

from __future__ import annotations

from collections.abc import Hashable

from otel_ml.recording import verdicts
from otel_ml.recording.passes import Pass
from otel_ml.recording.places import Places
from otel_ml.telemetry.stamps import PAUSE
from otel_ml.telemetry.step import BATCH_SIZE, EVAL, LOSS, TOKENS, TRAIN

_MAX_SITES = 1000


class Filing(Places):
    """Empties a loop's places into the recorder, in the order in which their steps ended."""

    def unnumbered(self, mode: str) -> int:
        """How many steps of `mode` are over, and only wait for what comes next."""
        if mode != TRAIN:
            return len(self._held)
        return (self.done is not None) + (len(self.pending) if self.habits.by_hand else 0)

    def number_finished(self, mode: str) -> None:
        """Give those steps their numbers, before the mode's count jumps."""
        self._emit_done()
        if mode != TRAIN:
            self._resolve_held(amid_training=False)
        elif self.habits.by_hand:
            self._emit_pending()

    def _close_gap(self, work: Pass) -> None:
        """In a loop, a step starts where the one before it ended."""
        if (
            work.since is not None
            and work.since < work.start
            and (not work.models or work.shares_a_model(self.habits.training))
        ):
            work.start = work.since

    def _resolve_held(self, *, amid_training: bool) -> None:
        held, self._held = self._held, []
        for work in held:
            self._emit_inference(work, amid_training=amid_training)

    def _emit_inference(self, work: Pass, *, amid_training: bool) -> None:
        if work.left and work.learns and not work.error and self.habits.expects_training:
            self._discard(work)  # A signal came before its backward pass.
            return
        mode = verdicts.inference_mode(work, self.habits, amid_training=amid_training)
        if self._host is not None and not (self._host.mode == TRAIN and work.resting):
            self._emit(work, self._host.mode)
            return
        self._remember(work.site, mode)
        if work.scored:
            self.habits.scoring_sites.add(work.site)
        if mode == EVAL:
            self._close_gap(work)
            work.end = max(work.end, work.until or 0)
        self._emit_done()
        for interrupted in (*self.pending[-1:], self._host):
            if interrupted is not None:
                interrupted.stamp(PAUSE, work.start, work.end)
        self.boundaries += 1
        self._emit(work, mode)

    def _emit_measurements(self) -> bool:
        """No update follows the pending passes. In evaluation mode, they only measured gradients."""
        at_rest = all(each.resting and each.fetches and not each.learns for each in self.pending)
        if not (at_rest and self.habits.learns and self._host is None):
            return False
        for work in self.pending:
            work.scored = True
        self._emit_looks(amid_training=True)
        return True

    def _emit_looks(self, *, amid_training: bool = False) -> None:
        """The pending passes were inference. What they back-propagated is a loss only if they were scored."""
        pending, self.pending = self.pending, []
        for work in pending:
            work.readings = {name: each for name, each in work.readings.items() if each.by_hand}
            if not work.scored:
                work.forget_losses()
                work.sums = {name: each for name, each in work.sums.items() if name != LOSS}
            self._emit_inference(work, amid_training=amid_training)

    def _emit_pending(self) -> None:
        pending, self.pending, self._moves = self.pending, [], 0
        for work in pending:
            self._emit_done()
            self.boundaries += 1
            self._emit(work, TRAIN)

    def _emit_done(self) -> None:
        if self.done is not None:
            done, self.done = self.done, None
            self._emit(done, TRAIN)

    def _emit(self, work: Pass, mode: str) -> None:
        host, recorder = self._host, self.recorder
        if samples := work.samples:
            work.add(BATCH_SIZE, samples)
        if work.tokens:
            work.add(TOKENS, work.tokens)
        if host is not None and (mode in (host.mode, TRAIN)):
            host.absorb(work)
        elif (lane := recorder.lane(mode)).by_hand:
            self._discard(work)
        else:
            if lane.number(work) and mode != TRAIN and not work.readings:
                for model in work.models:
                    model.read_weights(work, [(mode, work.due)])
            work.moved = work.scale = None
            recorder.finish(work)

    def _discard(self, work: Pass) -> None:
        """It is no step, but what the user saved in it is kept."""
        if self._host is not None:
            self._host.absorb(work)
        else:
            self.recorder.salvage(work)

    def _remember(self, site: Hashable, mode: str) -> None:
        if len(self.habits.verdicts) >= _MAX_SITES:
            self.habits.verdicts.clear()
            self.habits.scoring_sites.clear()
        self.habits.verdicts[site] = mode
