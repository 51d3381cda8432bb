"""Each rule names its fault and no other, keeps quiet about what only looks like it, and ignores batching."""

import math

import numpy as np
import pytest

from otel_ml import summarize
from otel_ml.diagnosis.examiner import Examiner
from otel_ml.diagnosis.rulebook import Rulebook
from otel_ml.diagnosis.rules import BUILT_IN
from otel_ml.store.components import ComponentStats
from tests.diagnosis.made_up import (
    LOOKS,
    Worker,
    changed,
    diagnose,
    falling,
    layers,
    memory,
    noise,
    sound,
    units,
    updates,
)

STEPS = np.arange(300)
FLAT = 2.3 + noise(300, 0.03)
NAN_FROM_137 = changed(falling(), slice(137, None), math.nan)
NEW_TASK = np.r_[falling(150), 0.2 + 8 * np.exp(-np.arange(150) / 10)]


def origin(step, where, subject, **more):
    return "origin", step, {"where": where, "subject": subject, "ago": 0, **more}


def stall(step, seconds, waiting, state="stalled"):
    return "stall", step, {"state": state, "seconds": seconds, "waiting": waiting, "phase": "data"}


def recompiles(count, seconds):
    data = {"function": "forward", "compiler": "torch.compile", "seconds": seconds}
    return [("recompile", 5 + each, {**data, "count": each + 2}) for each in range(count)]


def importance(share, features=10):
    return [
        ("importance", step, {"shares": {"id": share(step)}, "features": features}) for step in (0, 10, 299)
    ]


def weights(step, hashes, group=0):
    roster = "roster", 0, {"key": "k", "names": ["a.weight", "b.weight"], "group": group, "method": "m"}
    return [roster, *(("fingerprint", at, {"roster": "k", "hashes": hashes(at)}) for at in step)]


def in_step(*own):
    """Ranks that each take their `own` milliseconds outside any phase, and then wait for the slowest."""
    slowest = np.max(np.broadcast_arrays(*own), axis=0)
    return [Worker(phases={"forward": 10, "other": each, "wait": slowest - each}) for each in own]


def groups(*rates):
    """Under Adam, an update is about ten times the learning rate, as a share of the weights."""
    named = dict(zip(("a.weight", "b.weight", "c.weight"), rates, strict=False))
    data = {"ratios": {name: 10 * rate for name, rate in named.items()}, "rates": named}
    return [("updates", step, data) for step in LOOKS]


def fading(step):
    return {f"{depth}.weight": 0.01 * 0.05 ** (7 - depth) for depth in range(8)}


FAULTS = {
    "a NaN between summarised steps": (
        ("non_finite", 137, "loss"),
        Worker(NAN_FROM_137, tensors=layers(sound)),
    ),
    "a NaN in a module": (
        ("non_finite", 137, "norm"),
        Worker(NAN_FROM_137, notes=[origin(137, "module", "norm", batch_finite=True)]),
    ),
    "a NaN gradient that the next step sees": (
        ("non_finite", 136, "gradient/a"),
        Worker(NAN_FROM_137, notes=[origin(137, "gradient", "gradient/a", ago=1)]),
    ),
    "a NaN loss under a loss scaler": (("non_finite", 137, "loss"), Worker(NAN_FROM_137, skipped=(137,))),
    "one rank's NaN, which reaches all": (
        ("non_finite", 137, "input", "worker_1"),
        Worker(NAN_FROM_137, notes=[origin(137, "gradient", "gradient/a")]),
        Worker(NAN_FROM_137, notes=[origin(137, "input", "input")]),
    ),
    "gradients that grow": (
        ("exploding_gradients", 100, "b.weight"),
        Worker(
            changed(falling(), slice(90, None), 1e6), tensors=layers(lambda s: {"b.weight": 0.1 * 1.1**s})
        ),
    ),
    "gradients that grow while the optimizer hides it": (
        ("exploding_gradients", 200, "a.weight"),
        Worker(tensors=layers(lambda step: {"a.weight": 1e4 if step > 150 else 0.1})),
    ),
    "gradients that clipping holds back": (
        ("exploding_gradients", 150, "grad_norm"),
        Worker(scalars={"grad_norm": changed(np.ones(300), slice(150, None), 1e4)}),
    ),
    "a loss that runs away between summarised steps": (
        ("exploding_gradients", 140, "b.weight"),
        Worker(changed(falling(), slice(140, 146), 10.0 ** np.arange(2, 8)), tensors=layers(sound)),
    ),
    "a steady divergence, which large updates began": (
        ("exploding_gradients", 13, "a.weight"),
        Worker(
            1.2**STEPS,
            tensors=layers(lambda step: {"a.weight": 0.1 * 1.1**step}, looks=(0, 2, 10, 100)),
            notes=updates(lambda step: {"a.weight": 3}),
        ),
    ),
    "one huge update, after which the gradients calm down": (
        ("update_ratio", 0, "a.weight"),
        Worker(
            changed(FLAT, slice(1, 12), 1e5),
            tensors=layers(lambda step: {"a.weight": 1e4 if 0 < step <= 10 else 0.1}),
            notes=updates(lambda step: {"a.weight": 1e-3 if step else 90}),
        ),
    ),
    "a few bad batches, under clipping": (
        ("loss_spike", 150, "loss"),
        Worker(
            changed(falling(), slice(150, 155), 5e3),
            scalars={"grad_norm": changed(np.ones(300), slice(150, 155), 1e4)},
        ),
    ),
    "gradients that fade to nothing": (
        ("vanishing_gradients", 0, "first.weight"),
        Worker(tensors=layers(lambda step: {"first.weight": 0, "next.weight": 1e-42, **fading(step)})),
    ),
    "gradients that fade": (("vanishing_gradients", 0, "0.weight"), Worker(FLAT, tensors=layers(fading))),
    "gradients that fade in a later branch": (
        ("vanishing_gradients", 0, "0.weight"),
        Worker(tensors=layers(lambda step: {"stem.weight": 0.01, **fading(step)})),
    ),
    "dead units, and all that follows": (
        ("dead_units", 0, "act"),
        Worker(FLAT, notes=units(lambda step: 0.98), tensors=layers(fading)),
    ),
    "units that die late": (("dead_units", 200, "act"), Worker(notes=units(lambda step: 1.0 * (step > 100)))),
    "most units that die before the last look": (
        ("dead_units", 200, "act"),
        Worker(notes=units(lambda step: 0.9 if step > 100 else 0.1)),
    ),
    "saturation": (("saturated_activation", 0, "act"), Worker(notes=units(lambda step: 0.9, "saturated"))),
    "a parameter that stays": (
        ("not_updating", 0, "b.weight"),
        Worker(tensors=layers(sound, lambda name, step: name != "b.weight")),
    ),
    "a gradient that is taken and never applied": (
        ("not_updating", 0, "c.weight"),
        Worker(
            tensors=layers(lambda step: {"a.weight": 0.01 + step}),
            notes=[
                ("updates", s, {"unchanged": ["c.weight"], "unowned": ["c.weight"]})
                for s in (2, 10, 100, 200)
            ],
        ),
    ),
    "tiny updates": (
        ("update_ratio", 0, "a.weight"),
        Worker(FLAT, notes=updates(lambda s: {"a.weight": 1e-8})),
    ),
    "one update that wipes the weights out": (
        ("update_ratio", 0, "a.weight"),
        Worker(
            changed(FLAT, slice(1, 9), 500),
            notes=updates(lambda step: {"a.weight": 1e-3 if step else 12})
            + units(lambda step: 1.0 * (step > 0)),
        ),
    ),
    "a flat loss": (("loss_not_decreasing", 0, "loss"), Worker(FLAT)),
    "nothing to learn, so that the last layer shrinks": (
        ("loss_not_decreasing", 0, "loss"),
        Worker(FLAT, notes=updates(lambda step: {"a.weight": 0.01, "head.weight": 0.2})),
    ),
    "a leap that undoes what was learnt": (
        ("loss_spike", 200, "loss"),
        Worker(changed(FLAT - STEPS / 400 * (STEPS < 200), 200, 90)),
    ),
    "a rising loss": (("loss_not_decreasing", 0, "loss"), Worker(FLAT + STEPS / 100)),
    "one bad batch, on a summarised step": (
        ("loss_spike", 200, "loss"),
        Worker(changed(falling(), 200, 40), tensors=layers(lambda s: {"a.weight": 1e3 if s == 200 else 0.1})),
    ),
    "validation that turns": (
        ("overfit", 59, "loss"),
        Worker(evaluations={step: 0.9 + abs(step - 59) / 200 for step in range(19, 300, 20)}),
    ),
    "validation that turned before it was first measured": (
        ("overfit", 99, "loss"),
        Worker(falling() / 4 ** (STEPS / 99), evaluations={99 + 40 * n: 4.5 + n / 10 for n in range(5)}),
    ),
    "a boosted model's validation": (
        ("overfit", 60, "validation_1-logloss"),
        Worker(scalars={"validation_1-logloss": 0.9 + abs(STEPS - 60) / 200}),
    ),
    "a slow loader": (("input_bound", 3, "data"), Worker(phases={"data": 20, "forward": 10})),
    "a loader that falls behind every fourth step": (
        ("input_bound", 3, "data"),
        Worker(phases={"data": 80 * (STEPS % 4 == 0), "forward": 10}),
    ),
    "a loader that becomes slow": (
        ("input_bound", 175, "data"),
        Worker(phases={"data": 1 + 40 * (STEPS >= 175), "forward": 10}),
    ),
    "steps that become slow": (
        ("slowdown", 175, "other"),
        Worker(phases={"other": 20 * (STEPS >= 175), "forward": 10}),
    ),
    "steps that become slow near the end": (
        ("slowdown", 250, "other"),
        Worker(phases={"other": 40 * (STEPS >= 250), "forward": 10}),
    ),
    "a leak that begins half way": (
        ("memory_growth", 155, "resident"),
        Worker(notes=memory(lambda step: 2 * max(step - 150, 0))),
    ),
    "a leak that is freed at the end": (
        ("memory_growth", 0, "resident"),
        Worker(notes=memory(lambda step: step * (step < 290))),
    ),
    "recompiles": (("recompiles", 5, "forward"), Worker(notes=recompiles(6, 0.3))),
    "a leak": (("memory_growth", 0, "resident"), Worker(notes=memory(lambda step: step))),
    "a stall": (("hang", 299, "data"), Worker(notes=[stall(299, 20, False)])),
    "a rank that is stuck": (
        ("hang", 299, "worker_1", "worker_1"),
        Worker(notes=[stall(299, 20, True)]),
        Worker(notes=[stall(299, 20, False)]),
    ),
    "a rank that is frozen": (
        ("hang", 299, "worker_2", "worker_2"),
        *[Worker(notes=[stall(299, 20, True)])] * 2,
        Worker(),
    ),
    "a rank that is slow outside any phase": (("straggler", 2, "worker_1", "worker_1"), *in_step(1, 20, 1)),
    "a rank that becomes slow": (("straggler", 150, "worker_0"), *in_step(1 + 30 * (STEPS >= 150), 1)),
    "a slow rank whose peers wait unseen": (
        ("straggler", 2, "worker_1", "worker_1"),
        Worker(phases={"data": 1, "backward": 35}),
        Worker(phases={"data": 31, "backward": 5}),
    ),
    "a replica that drifts": (
        ("replica_drift", 100, "worker_0"),
        Worker(notes=weights((0, 100), lambda step: "0" * 15 + "01"[step > 0])),
        *[Worker(notes=weights((0, 100), lambda step: "0" * 16))] * 2,
    ),
    "three quarters of a layer, dead from the start": (
        ("dead_units", 0, "act"),
        Worker(notes=units(lambda step: 0.75)),
    ),
    "one group's tiny learning rate": (("update_ratio", 0, "a.weight"), Worker(notes=groups(1e-7, 3e-3))),
    "labels that become noise": (
        ("loss_spike", 150, "loss"),
        Worker(np.r_[falling(150), 2.3 + 6 * np.exp(-np.arange(300) / 10)]),
    ),
    "a leap of the learning rate, which the model gets over": (
        ("loss_spike", 150, "loss"),
        Worker(NEW_TASK, scalars={"learning_rate": changed(np.full(300, 1e-3), 149, 0.1)}),
    ),
    "a leap amid validation": (
        ("loss_spike", 200, "loss"),
        Worker(changed(falling(), 200, 40), evaluations=dict.fromkeys(range(300), 1.0)),
    ),
    "a leap at the top of a warm-up": (
        ("loss_spike", 200, "loss"),
        Worker(
            changed(falling(), 200, 40),
            scalars={"learning_rate": np.interp(STEPS, [0, 210, 299], [1e-8, 1, 0])},
        ),
    ),
    "a leaked label": (("feature_dominance", 0, "id"), Worker(notes=importance(lambda step: 0.99))),
}

WARM_UP = {"learning_rate": 1e-3 * STEPS / 1e5}
HEALTHY = {
    "plain": [
        Worker(tensors=layers(sound), notes=units(lambda s: 0.4) + updates(lambda s: {"a.weight": 1e-3}))
    ],
    "converged at once": [Worker(changed(0.5 + noise(300, 0.02), slice(3), [2.3, 1.4, 0.8]))],
    "converged before it was resumed": [Worker(FLAT, first=5000)],
    "good from the start": [Worker(0.15 * np.exp(noise(300, 0.45)), scalars={"batch_size": 32})],
    "learning slowly": [Worker(FLAT - STEPS / 3000)],
    "a slow start in a short, noisy run": [Worker((1 - STEPS / 1400 + 0.12 * np.sin(STEPS * 2.0))[:120])],
    "too short to tell": [Worker(FLAT[:60])],
    "warming up": [
        Worker(FLAT, scalars=WARM_UP, notes=updates(lambda step: {"a.weight": 1e-9 * (1 + step)}))
    ],
    "a game": [Worker(changed(FLAT, 200, 40), notes=[("training", 0, {"shared": True})])],
    "a policy's loss": [Worker(noise(300, 1) ** 3)],
    "batches of one": [Worker(falling() * np.random.default_rng(0).exponential(1, 300) ** 1.5)],
    "a last batch of one": [
        Worker(changed(falling(), STEPS % 99 == 98, 9), scalars={"batch_size": 32 - 31 * (STEPS % 99 == 98)})
    ],
    "a first update that the model gets over": [
        Worker(changed(falling(), slice(1, 4), 150), notes=updates(lambda s: {"a.weight": 4 / (1 + s) ** 2}))
    ],
    "a wide layer that sheds what it does not need": [
        Worker(notes=units(lambda s: 0.9 * (s > 2), width=512))
    ],
    "a confident model's validation loss, which creeps up": [
        Worker(falling() / (1 + STEPS / 30), evaluations={s: 0.15 + s / 1700 for s in range(19, 300, 20)})
    ],
    "one model after another": [
        Worker(np.r_[falling(150), 10 * falling(150)], notes=[("training", 150, {"resumed": False})])
    ],
    "one model after another, unannounced": [Worker(np.r_[falling(200), falling(200)])],
    "a loss scaler's overflow": [
        Worker(scalars={"grad_norm": changed(np.ones(300), 7, math.inf)}, skipped=(7,))
    ],
    "metrics that are undefined": [Worker(scalars={"precision": math.nan, "best_loss": math.inf})],
    "a mask": [Worker(tensors={0: {"attention": [0, -math.inf]}})],
    "a bias before a norm layer": [
        Worker(tensors=layers(lambda s: {**sound(s), "a.bias": 1e-10}, lambda name, step: name != "a.bias"))
    ],
    "a branch that is scaled down": [Worker(tensors=layers(lambda step: {**sound(step), "b.weight": 1e-9}))],
    "an adapter that starts at zero": [
        Worker(tensors=layers(lambda s: {"a.weight": 0.01 * (s > 2), "b.weight": 0.01}))
    ],
    "gradients that shrink as it converges": [Worker(tensors=layers(lambda s: {"a.weight": 0.1 * 0.9**s}))],
    "updates that shrink as it converges": [Worker(notes=updates(lambda s: {"a.weight": 1e-3 * 0.8**s}))],
    "large updates to tiny weights": [Worker(notes=updates(lambda s: {"a.weight": 50 / (1 + s) ** 3}))],
    "units that wake up": [Worker(notes=units(lambda step: 0.95 * (step <= 10)))],
    "silent units in a batch of one": [Worker(notes=units(lambda step: 0.9, rows=1))],
    "validation that levels off": [
        Worker(evaluations={step: 0.5 + 0.03 * math.sin(step) for step in range(19, 300, 20)})
    ],
    "a loader's large share of a tiny step": [Worker(phases={"data": 2, "forward": 0.5})],
    "one long wait for data": [Worker(phases={"data": changed(np.ones(300), 150, 9000), "forward": 10})],
    "a busy machine": [
        Worker(
            phases={"forward": 10 + 30 * (STEPS >= 150), "data": 3 + 9 * (STEPS >= 150)},
            notes=[("load", 150, {"own_share": 0.25})],
        )
    ],
    "longer sequences later": [
        Worker(phases={"forward": 10 + 30 * (STEPS >= 150)}, scalars={"tokens": 100 + 300 * (STEPS >= 150)})
    ],
    "a few recompiles": [Worker(notes=recompiles(2, 3))],
    "functions of one name, each compiled twice": [Worker(notes=recompiles(1, 3) * 6)],
    "a cache that fills": [Worker(notes=memory(lambda step: 3 * min(step, 150)))],
    "ranks that take turns at being late": in_step(20 * (STEPS % 2), 20 * (1 - STEPS % 2)),
    "a rank that alone saves checkpoints": [
        Worker(phases={"forward": 10, "wait": 0, "checkpoint": 300 * (STEPS % 10 == 0)}),
        Worker(phases={"forward": 10, "wait": 300 * (STEPS % 10 == 0)}),
    ],
    "an ensemble": [Worker(notes=weights((0, 100), lambda step, c=c: c * 16, None)) for c in "01"],
    "a feature that only leads at first": [Worker(notes=importance(lambda step: 1 - step / 600))],
    "a warm restart that shakes the loss": [
        Worker(changed(falling(), 210, 4), scalars={"learning_rate": 1 - STEPS % 200 / 200})
    ],
    "tasks that keep changing, some of them easy": [
        Worker(np.r_[NEW_TASK, NEW_TASK[150:], changed(np.full(50, 0.2), 0, 4)])
    ],
    "a new task": [Worker(NEW_TASK)],
    "a search for the learning rate, and then the training": [
        Worker(
            np.r_[falling(90), 90.0 * np.arange(1, 11), falling(200)],
            scalars={"learning_rate": np.r_[np.geomspace(1e-7, 10, 100), np.full(200, 0.01)]},
            notes=[("training", 100, {"resumed": True})],
        )
    ],
    "a search for the learning rate, and then the training with the same optimizer": [
        Worker(
            np.r_[falling(90), 90.0 * np.arange(1, 11), falling(200)],
            scalars={"learning_rate": np.r_[np.geomspace(1e-7, 10, 100), np.full(200, 0.01)]},
        )
    ],
    "only a frozen layer was chosen for recording": [
        Worker(scalars={"learning_rate": 0.01}, tensors={step: {"a.weight": noise(50, 1)} for step in LOOKS})
    ],
    "episodes that get longer": [
        Worker((20 + STEPS) * np.random.default_rng(0).exponential(1, 300), phases={"forward": 3})
    ],
    "episodes that take longer": [Worker(phases={"forward": 5 + STEPS / 5, "backward": 5 + STEPS / 5})],
    "learning rates that decay from layer to layer": [Worker(notes=groups(1e-7, 1e-5, 1e-3))],
    "three quarters of a narrow layer, silent by chance": [Worker(notes=units(lambda s: 0.75, width=16))],
    "three quarters of a layer, shed while it learnt": [Worker(notes=units(lambda s: 0.75 * (s > 2)))],
    "two features": [Worker(notes=importance(lambda step: 0.99, features=2))],
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_one_finding(name, tmp_path):
    expected, *workers = FAULTS[name]
    (finding,) = diagnose(tmp_path, *workers).findings
    assert (finding.rule, finding.step, finding.subject, finding.worker) == (*expected, "worker_0")[:4]
    assert any(map(str.isdigit, finding.evidence)) and finding.advice.endswith(".")


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_none(name, tmp_path):
    assert diagnose(tmp_path, *HEALTHY[name]).findings == ()


@pytest.mark.parametrize("cut", [99, 100, 101])
def test_a_search_for_the_rate_may_end_anywhere_in_a_block(cut, tmp_path):
    (worker,) = HEALTHY["a search for the learning rate, and then the training with the same optimizer"]
    assert diagnose(tmp_path, worker, cuts=[cut]).findings == ()


@pytest.mark.parametrize("name", FAULTS)
def test_batching_makes_no_difference(name, tmp_path):
    _, *workers = FAULTS[name]
    cuts = [1, 2, 3, 137, 138, 200, 201, *np.random.default_rng(0).integers(300, size=25).tolist()]
    whole, pieces = diagnose(tmp_path / "a", *workers), diagnose(tmp_path / "b", *workers, cuts=cuts)
    said = [[(each.headline, each.evidence, each.advice) for each in one.findings] for one in (whole, pieces)]
    assert said[0] == said[1] and whole.checked == pieces.checked


def test_every_rule_has_a_case():
    planted = {expected[0] for expected, *_ in FAULTS.values()}
    assert {rule.id for rule in BUILT_IN} - planted == {"slow_component"}  # `test_live.py` has that one.


@pytest.mark.parametrize(
    ("slow", "is_found"),
    [
        (np.geomspace(0.005, 0.2, 40), False),
        (np.geomspace(0.02, 0.9, 20), True),
        (np.geomspace(0.02, 0.9, 60), False),
        (np.linspace(0.06, 0.15, 30), True),
        ([0.02] * 20 + [0.05] * 30, True),
    ],
)
def test_threads_that_queue_for_a_processor_make_no_stage_slow(slow, is_found):
    examiner = Examiner(Rulebook(), "worker_0")
    times = summarize(np.r_[np.full(300, 0.002), slow])
    examiner.take_components([ComponentStats("serve", "rank", "predict", duration=times)])
    assert [each.subject for each in examiner.findings()] == ["rank"] * is_found


@pytest.mark.parametrize("cuts", [(), (20, 21, 22)])
@pytest.mark.parametrize(
    ("rates", "said"),
    [(0.2 ** (STEPS // 4), "nothing since step 20."), (1 - STEPS / 299, "ten times higher")],
)
def test_a_schedule_is_blamed_for_a_flat_loss_if_it_ran_out_early(rates, said, cuts, tmp_path):
    (finding,) = diagnose(tmp_path, Worker(FLAT, scalars={"learning_rate": rates}), cuts=cuts).findings
    assert said in finding.advice


def test_symptoms_stand_under_their_cause(tmp_path):
    _, worker = FAULTS["dead units, and all that follows"]
    (finding,) = diagnose(tmp_path, worker).findings
    assert [each.rule for each in finding.symptoms] == ["vanishing_gradients", "loss_not_decreasing"]


def test_an_explosion_comes_before_its_nan_and_unrelated_faults_after(tmp_path):
    loss = changed(changed(falling(), slice(130, 137), 10.0 ** np.arange(2, 9)), slice(137, None), math.nan)
    worker = Worker(loss, {"data": 20, "forward": 10}, {"grad_norm": loss})
    found = diagnose(tmp_path, worker).findings
    assert [each.rule for each in found] == ["exploding_gradients", "non_finite", "input_bound"]


def test_an_overflow_before_the_next_summarised_step_is_an_explosion(tmp_path):
    loss = changed(2.0 * 100.0 ** np.minimum(STEPS, 9), slice(6, None), math.nan)
    worker = Worker(loss, tensors=layers(lambda step: {"a.weight": 0.1 + step}, looks=(0, 2)))
    found = [each.headline for each in diagnose(tmp_path, worker).findings]
    assert found == ["exploding_gradients at train step 1: a.weight", "non_finite at train step 6: loss"]


def test_readings_of_memory_whose_step_lags_are_placed_by_their_time(tmp_path):
    def found(name, megabytes):
        readings = [(each[1] // 100 * 100, each) for each in memory(megabytes)]
        worker = Worker(notes=[(*each, late) for late, each in readings])
        return [each.rule for each in diagnose(tmp_path / name, worker).findings]

    assert found("leak", lambda step: step) == ["memory_growth"]
    assert found("cache", lambda step: 2 * min(step, 200)) == []


@pytest.mark.parametrize(("evaluates", "expected"), [(range(100, 160), []), (range(20), ["hang"])])
def test_a_rank_that_evaluates_while_the_others_wait_does_not_hang(evaluates, expected, tmp_path):
    waiting = Worker(notes=[stall(140, 0.4, True), stall(160, 0.6, True, "resumed")])
    found = diagnose(tmp_path, Worker(evaluations=dict.fromkeys(evaluates, 1.0)), waiting).findings
    assert [each.rule for each in found] == expected


def test_a_long_run_is_judged_in_bounded_memory(tmp_path):
    import pickle

    import otel_ml
    from otel_ml.diagnosis.checking import Checker
    from otel_ml.settings import Settings
    from tests.diagnosis.made_up import write

    def held(steps):
        worker = Worker(changed(falling(steps), steps - 7, 40))
        run = otel_ml.open_run(write(tmp_path / str(steps), worker, cuts=range(0, steps, 4096)))
        checker = Checker(run, Settings())
        checker.advance()
        checker.finish()
        assert [each.step for each in checker.diagnosis().findings] == [steps - 7]
        return len(pickle.dumps(checker._examiners["worker_0"].rules))

    assert held(600_000) < 1.5 * held(200_000) < 200_000


def test_large_updates_stand_when_later_ones_are_not_finite(tmp_path):
    notes = updates(lambda step: {"a.weight": 0.3 if step < 200 else math.nan})
    assert [each.rule for each in diagnose(tmp_path, Worker(notes=notes)).findings] == ["update_ratio"]


@pytest.mark.parametrize("seed", range(12))
def test_no_rule_raises_on_wild_numbers(seed, tmp_path):
    random = np.random.default_rng(seed)

    def wild(size=None):
        odd = random.choice([0, 1e-300, 1e150, -1, math.inf, math.nan], size)
        return np.where(random.random(size) < seed / 40, odd, random.lognormal(0, seed / 2, size))

    def times():
        return np.repeat(random.choice([0, 1, 50, 9000], 10), 30)

    def worker():
        notes = updates(lambda step: {"a.weight": float(wild())}) + memory(lambda step: 500 * random.random())
        tensors = layers(lambda step: {"a.weight": wild(), "b.weight": wild()})
        scalars = {name: wild(300) for name in ("grad_norm", "learning_rate", "val_loss", "batch_size")}
        evaluations = {step: wild() for step in range(9, 300, 10)}
        return Worker(wild(300), {"data": times(), "wait": times()}, scalars, tensors, notes, evaluations)

    assert not diagnose(tmp_path, worker(), worker(), cuts=random.integers(300, size=5).tolist()).failed
