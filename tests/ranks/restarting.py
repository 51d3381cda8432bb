"""A job whose second rank dies once, and that torchrun then starts again from its checkpoint."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import otel_ml
from tests.adapters.pytorch.nets import data, setup, train
from tests.ranks.launching import join_group

SAVED_AT, DIES_AT, STEPS = 100, 150, 180

if __name__ == "__main__":
    checkpoint = torch.load("checkpoint.pt") if Path("checkpoint.pt").exists() else None
    first = checkpoint["step"] if checkpoint else 0
    otel_ml.set_step(first)
    rank = join_group()
    model, optimizer, criterion = setup()
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
    parallel = DistributedDataParallel(model)
    for step in range(first, STEPS):
        if (step, rank, first) == (SAVED_AT, 0, 0):
            torch.save({"step": step, "model": model.state_dict()}, "checkpoint.pt")
        if (step, first) == (DIES_AT, 0):
            otel_ml.get_collections()  # It returns once the steps so far are written.
            dist.barrier()
            if rank:
                os._exit(1)
        train(parallel, optimizer, criterion, [data()])
    dist.destroy_process_group()
