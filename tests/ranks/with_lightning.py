"""Lightning starts its own second rank, after the first has had a look at its data and its model."""

import time

import lightning.pytorch as pl

from tests.adapters.lightning.modules import Lit, loader, trainer
from tests.ranks.launching import join_group

DELAY = 0.2


class OverFiles(pl.strategies.DDPStrategy):
    def setup_distributed(self):
        self.set_world_ranks()
        join_group(self.global_rank, 2)


class Dawdling(Lit):
    def training_step(self, batch):
        time.sleep(DELAY * self.global_rank)
        loss = super().training_step(batch)
        self.log("mean_loss", loss, sync_dist=True)
        return loss


if __name__ == "__main__":
    module = Dawdling()
    module.net(next(iter(loader(1)))[0])
    trainer(devices=2, strategy=OverFiles()).fit(module, loader(24), loader(4))
