"""`otel-ml check`, its settings, and users' rules."""

import json
import math
import threading

import numpy as np
import pytest

import otel_ml
from otel_ml.cli import check, terminal
from otel_ml.collections import PYTORCH_REGEXES, Collection, CollectionManager, modes
from otel_ml.diagnosis.rules import BUILT_IN
from otel_ml.store.layout import undecided_file
from otel_ml.store.table import StepBlock, encode
from otel_ml.store.writer import RunWriter
from tests.cli.conftest import cli  # noqa: F401
from tests.diagnosis.made_up import EPOCH, Worker, changed, falling, layers, sound, units, write
from tests.recorded import ROOT

SMDEBUG = ROOT / "tests/data/smdebug/runs"
SLOW_LOADER = Worker(phases={"data": 20, "forward": 10}, scalars={"accuracy": 0.1})
MY_RULES = """
import otel_ml

class LowAccuracy(otel_ml.Rule):
    floor = 0.5

    def on_scalar(self, name, value, step, mode):
        if name == "accuracy" and step >= 200 and value < self.floor:
            self.report(step, name, f"Accuracy is only {value:.0%}.", "Check the labels.", accuracy=value)

class Broken(otel_ml.Rule):
    def on_steps(self, block):
        return 1 / 0
"""


@pytest.fixture
def checked(cli):  # noqa: F811
    def run(*arguments):
        outcome = cli("check", *arguments, "--json")
        document = json.loads(outcome.out, parse_constant=pytest.fail)
        assert outcome.status == (1 if document["findings"] else 2 if document["failed"] else 0)
        return document

    return run


@pytest.fixture
def text(cli):  # noqa: F811
    return lambda *arguments: cli("check", *arguments)


def rules_in(document):
    return [finding["rule"] for finding in document["findings"]]


def test_json_has_the_contracts_keys_and_accounts_for_every_rule(checked, tmp_path):
    document = checked(write(tmp_path / "run", SLOW_LOADER))
    (finding,) = document["findings"]
    assert list(finding)[:7] == ["rule", "mode", "step", "worker", "subject", "evidence", "advice"]
    assert finding["numbers"]["share"] == pytest.approx(2 / 3) and "67%" in finding["evidence"]
    assert sorted([*document["checked"], *document["lacking"]]) == sorted(rule.id for rule in BUILT_IN)
    assert "loss_spike" in document["checked"] and "straggler" in document["lacking"]


def test_text_gives_the_verdict_first_and_says_what_lacked_data(text, tmp_path):
    status, out, _ = text(write(tmp_path / "run", Worker()))
    assert status == 0 and out.startswith("made-up: nothing wrong found.")
    assert "dead_units needs the activations" in out


def test_a_name_stays_text(text, tmp_path):
    notes = [("origin", 5, {"where": "module", "subject": "\x1b[2Jnorm\r\u202e"})]
    status, out, _ = text(write(tmp_path / "run", Worker(notes=notes)))
    assert status == 1 and r"\x1b[2Jnorm\r\u202e" in out and out.replace("\n", "").isprintable()


def test_thresholds_come_from_flag_then_variable_then_file(checked, tmp_path, monkeypatch):
    folder = write(tmp_path / "run", SLOW_LOADER)
    (config := tmp_path / "c.toml").write_text("[rules.input_bound]\nshare = 0.9\n")
    assert rules_in(checked(folder, "--config", config)) == []
    monkeypatch.setenv("OTEL_ML_RULES", "input_bound.share=0.5")
    assert rules_in(checked(folder, "--config", config)) == ["input_bound"]
    assert rules_in(checked(folder, "--rules", "Input-Bound.share = 0.8")) == []
    assert checked(folder, "--rules", "all=off,loss_spike=on")["checked"] == ["loss_spike"]


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        ("overfitt=off", "did you mean overfit?"),
        ("input_bound.shar=0.5", "did you mean share?"),
        ("input_bound.share=50", "a share from 0 to 1, not '50'"),
        ("slowdown.factor=fast", "must be a number, not 'fast'"),
        ("slowdown.factor=nan", "must be a number"),
        ("slowdown.factor=-1", "0 or more"),
        ("slowdown=maybe", "true, 1, yes or on"),
        ("slowdown", "RULE.THRESHOLD=NUMBER"),
        ("non_finite.steps=1", "non_finite has no thresholds"),
    ],
)
def test_a_wrong_choice_is_refused(choice, said, text, tmp_path):
    status, _, err = text(write(tmp_path / "run", Worker()), "--rules", choice)
    assert status == 2 and said in err and "--rules" in err
    with pytest.raises(otel_ml.SettingError, match="rules"):
        otel_ml.init(tmp_path / "other", rules=choice)


def test_a_users_rule_runs_though_another_raises(checked, tmp_path):
    (mine := tmp_path / "mine.py").write_text(MY_RULES)
    folder = write(tmp_path / "run", SLOW_LOADER)
    document = checked(folder, "--custom-rules", mine)
    assert rules_in(document) == ["input_bound", "low_accuracy"] and document["findings"][1]["step"] == 200
    assert document["failed"] == {"broken": "ZeroDivisionError: division by zero (mine.py:13)"}
    quiet = checked(folder, "--custom-rules", mine, "--rules", "low_accuracy.floor=0.05,input_bound=off")
    assert rules_in(quiet) == [] and "broken" in quiet["failed"]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (None, "FileNotFoundError"),
        ("x = 1", "a subclass of otel_ml.Rule"),
        ("def (", "SyntaxError"),
        (MY_RULES.replace("Broken", "Overfit"), "a second rule with the id 'overfit'"),
        (MY_RULES.replace("on_steps", "on_step"), "Broken would never be called; give it one of"),
    ],
)
def test_a_file_without_usable_rules_is_refused(source, said, text, tmp_path):
    if source is not None:
        (tmp_path / "mine.py").write_text(source)
    status, _, err = text(write(tmp_path / "run", Worker()), "--custom-rules", tmp_path / "mine.py")
    assert status == 2 and said in err


def test_the_steps_that_a_killed_process_still_held_are_checked(checked, tmp_path):
    folder = write(tmp_path / "run", Worker(falling(50)))
    steps, losses = np.array([49, 50, 51]), np.array([math.nan, 0.5, math.nan])  # The first is out of date.
    held = StepBlock(modes.TRAIN, *[steps] * 4, np.zeros(3, "u1"), {}, {"loss": (steps, losses)})
    (folder / undecided_file("worker_0")).write_bytes(encode(held))
    assert [(each["rule"], each["step"]) for each in checked(folder)["findings"]] == [("non_finite", 51)]


def test_no_run_is_bad_input_and_an_empty_one_has_no_data(text, checked, tmp_path):
    assert text(tmp_path / "nothing").status == 2
    writer = RunWriter(tmp_path / "run", run_id="empty", launch="one")
    writer.write_hyperparameters({})
    writer.close()
    assert len(checked(tmp_path / "run")["lacking"]) == len(BUILT_IN)
    assert text(tmp_path / "run").out.startswith("empty: no data")


@pytest.mark.parametrize("stream", ["steps", "summaries", "notes"])
def test_damage_costs_only_what_it_hits(stream, checked, tmp_path):
    loss = changed(falling(), 290, math.nan)
    worker = Worker(loss, tensors=layers(sound), notes=units(lambda step: 0.3))
    folder = write(tmp_path / "run", worker, cuts=range(0, 300, 50))
    (file,) = folder.glob(f"otel/workers/*/{stream}-*")
    data = file.read_bytes()
    file.write_bytes(data[:60] + bytes(40) + data[100:] + data[:30])
    document = checked(folder)
    assert [each["step"] for each in document["findings"]] == [290] and not document["failed"]


def test_a_note_of_the_wrong_form_costs_only_its_rules(checked, tmp_path):
    worker = Worker(phases=SLOW_LOADER.phases, notes=[("units", 3, {"modules": 7})])
    document = checked(write(tmp_path / "run", worker))
    assert rules_in(document) == ["input_bound"]
    assert set(document["failed"]) == {"dead_units", "saturated_activation"}


def test_follow_says_a_finding_while_the_run_goes_and_ends_with_it(text, tmp_path, monkeypatch):
    writer, heard, say = (
        RunWriter(tmp_path / "run", run_id="live", launch="one"),
        threading.Event(),
        terminal.say,
    )
    Worker(falling(50)).write(writer)

    def train():
        Worker(changed(falling(50), 20, math.nan), first=50).write(writer)
        heard.wait(60)
        writer.close()

    def listen(words, stream=None):
        heard.set()
        return say(words, stream)

    monkeypatch.setattr(check, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(terminal, "say", listen)
    threading.Timer(0.2, train).start()
    status, out, _ = text(tmp_path / "run", "--follow")
    assert status == 1 and out.startswith("non_finite at train step 70: loss") and "live: 1 finding." in out


def test_follow_waits_for_the_folder_and_gives_up_on_a_killed_job(text, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(check, "_SILENT_SECONDS", 0.1)
    (write(tmp_path / "killed", SLOW_LOADER) / "training_job_end.ts").unlink()
    threading.Timer(0.2, (tmp_path / "killed").rename, [tmp_path / "run"]).start()
    status, out, err = text(tmp_path / "run", "--follow")
    assert status == 1 and "1 finding so far" in out and "the job seems gone" in err


def test_a_crash_is_not_called_sound(text, tmp_path):
    failure = "failure", 299, {"cause": "exception", "error": "KeyError", "message": "'label'"}
    out = text(write(tmp_path / "run", Worker(notes=[failure]))).out
    assert out.startswith("made-up: no finding. It ended on KeyError")


@pytest.mark.parametrize("name", sorted(path.name for path in SMDEBUG.iterdir()))
def test_smdebugs_own_runs(name, checked):
    # The two workers never averaged their gradients, and one tensor was saved to show NaN and infinity.
    expected = {"torch_two_workers": ["replica_drift"], "writer_dtypes": ["non_finite"]}
    document = checked(SMDEBUG / name)
    assert rules_in(document) == expected.get(name, []) and not document["failed"]
    assert "non_finite" in document["checked"] and "input_bound" in document["lacking"]


@pytest.mark.parametrize(
    ("tensors", "rule", "subject"),
    [
        (lambda step: {"relu_output_0": np.zeros((32, 8))}, "dead_units", "relu"),
        (lambda step: {"tanh_output_0": np.ones((32, 8))}, "saturated_activation", "tanh"),
        (lambda step: {"a.weight": np.ones(4), "gradient/a.weight": np.ones(4)}, "not_updating", "a.weight"),
        (lambda step: {"gradient/a.weight": np.full(4, 2.0**step)}, "exploding_gradients", "a.weight"),
        (lambda step: {"a.weight": np.full(4, math.nan if step > 9 else 1 + step)}, "non_finite", "a.weight"),
        (lambda step: {"MSELoss_output_0": np.array(2.0)}, "loss_not_decreasing", "loss"),
        (
            lambda step: {
                f"feature_importance/total_gain/f{n}": np.array([99.0 if n else 1e4]) for n in range(5)
            },
            "feature_dominance",
            "f0",
        ),
    ],
)
def test_raw_tensors_alone_show_faults(tensors, rule, subject, checked, tmp_path):
    writer = RunWriter(tmp_path / "run", run_id="raw", launch="one")
    writer.write_collections(CollectionManager({k: Collection(k, v) for k, v in PYTORCH_REGEXES.items()}))
    for step in range(0, 120, 10):
        writer.write_step(modes.TRAIN, step, step, EPOCH, tensors=tensors(step))
    writer.close()
    assert [(each["rule"], each["subject"]) for each in checked(tmp_path / "run")["findings"]] == [
        (rule, subject)
    ]
