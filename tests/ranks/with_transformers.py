"""The Trainer on two ranks from torch's `spawn`. It is stopped, and resumed from an earlier checkpoint."""

import os
import time

import torch.distributed as dist
import torch.multiprocessing

from tests.ranks.launching import join_group

DELAY = 0.4


def work(rank):
    import otel_ml
    from tests.adapters.transformers.tiny import texts, trainer

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    join_group()
    for checkpoint in (None, "out/checkpoint-4"):
        with otel_ml.init("run"):
            options = {"save_strategy": "steps", "save_steps": 4, "gradient_accumulation_steps": 2}
            made = trainer(texts(40), max_steps=10 if checkpoint else 6, ddp_backend="gloo", **options)
            made.on_batch = lambda number: time.sleep(DELAY / 2 * rank)
            made.train(checkpoint)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
