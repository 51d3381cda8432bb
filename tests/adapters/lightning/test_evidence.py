"""Evidence for diagnosis, though Lightning runs each batch inside the optimizer's step."""

import math

import lightning.pytorch as pl
import pytest

from otel_ml.diagnosis.checking import check
from tests.adapters.lightning.modules import Classifying, loader, trainer

AT = 6


class Faulty(Classifying, pl.LightningModule):
    fault = None

    def on_train_batch_start(self, batch, index):
        if index == AT:
            self.fault(self, batch)


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize(
    ("fault", "subject"),
    [
        (lambda model, batch: batch[0].fill_(math.nan), "input"),
        (lambda model, batch: model.net[1].register_forward_hook(lambda m, x, y: y.log()), "net.1"),
        (lambda model, batch: model.net[2].bias.register_hook(lambda g: g / 0), "gradient/Faulty_net.2.bias"),
    ],
)
def test_the_origin_of_a_nan_units_and_updates(record, fault, subject, clip):
    with record() as recorded:
        model = Faulty()
        model.fault = fault
        trainer(gradient_clip_val=clip).fit(model, loader(9))
    (origin,) = recorded.run.notes("origin")
    assert (origin.step - origin.data["ago"], origin.data["subject"]) == (AT, subject)
    assert [(each.step, *each.data["modules"]) for each in recorded.run.notes("units")] == [
        (0, "net.1"),
        (2, "net.1"),
    ]
    assert [(each.step, len(each.data["ratios"])) for each in recorded.run.notes("updates")] == [
        (0, 4),
        (2, 4),
    ]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda model, batch: None, []),
        (lambda model, batch: batch[0].fill_(math.nan), [("non_finite", "input")]),
        (lambda model, batch: model.net[0].bias.data.fill_(99), [("saturated_activation", "net.1")]),
    ],
)
def test_the_rules_read_it(record, fault, expected):
    with record() as recorded:
        model = Faulty()
        model.fault = fault
        trainer().fit(model, loader(12, size=32))
    assert [(each.rule, each.subject) for each in check(recorded.run).findings] == expected
