import logging
import signal
import warnings

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector import result
from torch import nn
from torch.utils.data import DataLoader

from tests.adapters.conformance import STEPS, Conformance
from tests.adapters.lightning.modules import loader, trainer

# The suite takes all that a script prints for ours.
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


class Noisy(pl.LightningModule):
    on_loss = None

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        Noisy.on_loss(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class TestLightning(Conformance):
    module = "lightning"

    def build(self):
        torch.manual_seed(0)
        return Noisy()

    def train(self, model, steps, on_step=lambda number: None):
        losses, handler = [], signal.getsignal(signal.SIGINT)
        Noisy.on_loss = lambda loss: (on_step(len(losses)), losses.append(loss))
        try:
            trainer(gradient_clip_val=0.5).fit(model, DataLoader(loader(steps).dataset, 4, shuffle=True))
            return losses
        except SystemExit as leaving:  # Lightning's answer to an interrupt, which it then ignores.
            signal.signal(signal.SIGINT, handler)
            interrupt = leaving.__context__
        raise interrupt

    def weights(self, model):
        return {f"Noisy_{name}": each.detach().numpy().copy() for name, each in model.named_parameters()}

    def random_state(self):
        return torch.get_rng_state().tolist()

    def patchable(self):
        return [call, pl.Trainer, pl.LightningModule, pl.utilities.CombinedLoader, result._ResultCollection]

    @pytest.mark.parametrize("torch_too", [True, False])
    def test_it_can_be_switched_off(self, record, monkeypatch, torch_too):
        """Unless PyTorch's adapter is off too, that one records the training."""
        monkeypatch.setenv("OTEL_ML_DISABLED_ADAPTERS", "lightning,torch" if torch_too else "lightning")
        before = self.snapshot()
        with record() as recorded:
            self.outcome()
            assert self.snapshot() == before
        assert not recorded.folder.exists() if torch_too else recorded.counts == {"train": STEPS}
