"""A user's own rule: what it is given, and what becomes of its findings and its errors."""

import numpy as np
import pytest

import otel_ml
from otel_ml.diagnosis.checking import check
from otel_ml.settings import resolve
from tests.diagnosis.made_up import Worker, diagnose, falling, layers, sound, units
from tests.diagnosis.test_live import events, train


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_users_rules_run_live_and_one_that_raises_harms_nothing(record, warnings_said):
    class LargeAttention(otel_ml.Rule):
        def on_tensors(self, tensors):
            if "attention" in tensors and tensors["attention"].max > 5:
                self.report(tensors.step, "attention", "It is large.")

    class Broken(otel_ml.Rule):
        def on_scalar(self, name, value, step, mode):
            raise KeyError(name)

    with record(custom_rules=[Broken, LargeAttention]) as recorded:
        for step in otel_ml.steps(range(20)):
            otel_ml.save_scalar("loss", 1.0)
            otel_ml.save_tensor("attention", np.full(4, float(step)))
    raised, found = warnings_said()
    assert (
        "the rule broken raised KeyError: 'loss'" in raised
        and found == "otel-ml: large_attention at train step 10: attention: It is large."
    )
    assert events(recorded) == [("train step", 10)] and recorded.counts == {"train": 20}


def test_a_users_rule_cannot_end_the_program_or_change_what_is_recorded(record, warnings_said):
    class Exits(otel_ml.Rule):
        def review(self, final):
            raise SystemExit("enough")

    class Sorts(otel_ml.Rule):
        def on_steps(self, block):
            block.scalars["loss"][1].sort()

    class KeepsItsOwn(otel_ml.Rule):
        def __init__(self):
            self.findings = []

        def on_scalar(self, name, value, step, mode):
            self.findings.append(step)
            self.report(step, name, "It was seen.")

    with record(custom_rules=[Exits, Sorts, KeepsItsOwn]) as recorded:
        train(falling(30))
    assert recorded.run.scalars("loss")[1].tolist() == falling(30).tolist()
    said = " ".join(warnings_said())
    assert "exits raised SystemExit: enough (test_custom.py:" in said and "sorts raised ValueError" in said
    assert "keeps_its_own at train step 0: loss: It was seen." in said


class HighNaNFreeGPULoss(otel_ml.Rule):
    limit = 2

    def on_scalar(self, name, value, step, mode):
        if value > self.limit:
            self.report(step, name, "It is high.", "Wait.", value=value)


def test_a_finding_is_in_the_mode_at_hand_and_check_repeats_it_without_the_rule(record, warnings_said):
    with record(custom_rules=[HighNaNFreeGPULoss]) as recorded:
        train([1.0, 1.0])
        with otel_ml.step("eval"):
            otel_ml.save_scalar("loss", 3.0)
    assert warnings_said() == ["otel-ml: high_nan_free_gpu_loss at eval step 0: loss: It is high. Wait."]

    def found(**settings):
        return check(recorded.run, settings=resolve(settings, {})).findings

    (finding,) = found()
    assert finding.headline == "high_nan_free_gpu_loss at eval step 0: loss"
    assert (finding.numbers, finding.subjects, finding.workers) == ({"value": 3}, ("loss",), ("worker_0",))
    assert found(custom_rules=[HighNaNFreeGPULoss]) == (finding,)
    assert found(custom_rules=[HighNaNFreeGPULoss], rules="high_nan_free_gpu_loss.limit=5") == ()
    assert found(rules="all=off") == ()


def test_what_a_rule_is_given_shows_nothing_of_ours(tmp_path):
    given = {}

    class Looks(otel_ml.Rule):
        def on_steps(self, block):
            given["block"] = block

        def on_tensors(self, tensors):
            given["tensors"] = tensors

        def on_note(self, note):
            given["note"] = note
            note.data["modules"].clear()

    worker = Worker(tensors=layers(sound), notes=units(lambda step: 1.0))
    assert [each.rule for each in diagnose(tmp_path, worker, custom_rules=[Looks]).findings] == ["dead_units"]
    assert {each.mode for each in given.values()} == {"train"}
    assert public(Looks) == {"id", "on_note", "on_scalar", "on_steps", "on_tensors", "report", "review"}
    assert public(given["tensors"]) == {"mode", "step", "get", "items", "keys", "values"}
    assert given["tensors"]["a.weight"].count == 50


@pytest.mark.parametrize(
    ("arguments", "keywords", "said"),
    [
        (("loss", 3, "High."), {}, "a step's number first"),
        ((3, "loss", "High."), {"layer": "fc"}, "only numbers as further keywords, and layer is 'fc'"),
        ((3, "loss", "High."), {"mode": "test"}, "mode must be train, eval"),
    ],
)
def test_a_wrong_report_says_what_is_wrong_and_where(arguments, keywords, said, tmp_path):
    class Wrong(otel_ml.Rule):
        def review(self, final):
            self.report(*arguments, **keywords)

    error = diagnose(tmp_path, Worker(), custom_rules=[Wrong]).failed["wrong"]
    assert said in error and "(test_custom.py:" in error
