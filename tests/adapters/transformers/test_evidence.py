"""Evidence for diagnosis under the Trainer."""

import pytest

from tests.adapters.transformers.tiny import texts, trainer

AT = 4
NORM = "transformer.h.0.ln_2"


@pytest.mark.parametrize(
    ("fault", "subject"),
    [
        (lambda norm: norm.register_forward_hook(lambda module, x, y: y.sqrt()), NORM),
        (
            lambda norm: norm.bias.register_hook(lambda each: each / 0),
            f"gradient/GPT2LMHeadModel_{NORM}.bias",
        ),
    ],
)
def test_the_origin_of_a_nan_and_updates(record, fault, subject):
    with record() as recorded:
        made = trainer(texts(12), gradient_accumulation_steps=2)
        made.on_batch = lambda number: number == AT and fault(made.model.get_submodule(NORM))
        made.train()
    (origin,) = recorded.run.notes("origin")
    assert (origin.step - origin.data["ago"], origin.data["subject"]) == (AT, subject)
    updates = list(recorded.run.notes("updates"))
    assert [each.step for each in updates] == [0, 2] and updates[1].data["unchanged"] == []
    assert 0 < updates[1].data["ratios"][f"GPT2LMHeadModel_{NORM}.weight"] < 0.1
