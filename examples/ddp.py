"""Data-parallel training on two CPU ranks, of which the second loads its data slowly."""

import tempfile
import time
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, IterableDataset

RANKS = 2


class Batches(IterableDataset):
    def __iter__(self):
        for _ in range(30):
            time.sleep(0.05 * distributed.get_rank())
            inputs = torch.randn(32, 20)
            yield inputs, inputs.sum(1, keepdim=True)


def train(rank, rendezvous):
    distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    model, criterion = nn.parallel.DistributedDataParallel(nn.Linear(20, 1)), nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for inputs, targets in DataLoader(Batches(), batch_size=None):
        optimizer.zero_grad()
        criterion(model(inputs), targets).backward()
        optimizer.step()
    distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder, "rendezvous").as_uri(),), nprocs=RANKS)
