"""What diagnosis is told of a boosted model, by default."""

from pytest import approx

from tests.adapters.xgboost.boosting import BINARY, Act, train


def test_the_shares_of_the_gain_are_noted_on_summarised_rounds_and_the_last(record):
    with record() as recorded:
        booster, _ = train(20, callbacks=[Act("after_iteration", lambda number: number == 5)])
    notes, gains = list(recorded.run.notes("importance")), booster.get_score(importance_type="total_gain")
    assert [each.step for each in notes] == [0, 2, 5]
    assert notes[-1].data["shares"] == approx(
        {name: gain / sum(gains.values()) for name, gain in gains.items()}
    )
    assert (notes[-1].data["features"], notes[-1].data["used"]) == (4, len(gains))


def test_a_linear_model_has_none(record):
    with record() as recorded:
        train(parameters={"booster": "gblinear", "objective": BINARY["objective"]})
    assert recorded.counts == {"train": 4} and not list(recorded.run.notes("importance"))


def test_another_models_training_is_told_apart(record):
    with record() as recorded:
        train(xgb_model=train()[0])
        train()
    assert [(each.step, each.data) for each in recorded.run.notes("training")] == [(8, {"resumed": False})]
