import pytest
import torch
import transformers
from transformers.trainer_callback import CallbackHandler

from tests.adapters.conformance import STEPS, Conformance
from tests.adapters.transformers.tiny import gpt, texts, trainer


class TestTransformers(Conformance):
    module = "transformers"

    def build(self):
        return gpt()

    def train(self, model, steps, on_step=lambda number: None):
        training = trainer(texts(steps * 2), model=model, gradient_accumulation_steps=2, logging_steps=2)
        training.on_batch = on_step
        training.train()
        return list(training.losses.values())

    def weights(self, model):
        return {
            f"GPT2LMHeadModel_{name}": each.detach().numpy().copy() for name, each in model.named_parameters()
        }

    def random_state(self):
        return torch.get_rng_state().tolist()

    def patchable(self):
        return [transformers.Trainer, CallbackHandler]

    @pytest.mark.parametrize("torch_too", [True, False])
    def test_it_can_be_switched_off(self, record, monkeypatch, torch_too):
        """Unless PyTorch's adapter is off too, that one records the training."""
        monkeypatch.setenv("OTEL_ML_DISABLED_ADAPTERS", "transformers,torch" if torch_too else "transformers")
        before = self.snapshot()
        with record() as recorded:
            self.outcome()
            assert self.snapshot() == before
        assert not recorded.folder.exists() if torch_too else recorded.counts == {"train": STEPS}
