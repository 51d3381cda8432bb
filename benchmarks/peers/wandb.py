"""Weights & Biases, offline, with its system monitor and error reporting off. Its service is counted."""

import os

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")

import wandb
from wandb.proto.wandb_internal_pb2 import Record

from peers import HISTOGRAM_INTERVAL, PHASES, Logger, children_cpu

FILE_HEADER, CHUNK_HEADER, BLOCK = 7, 7, 32_768
WHOLE, LAST = 1, 4


def records(path):
    """A `.wandb` file is a LevelDB log: records cut into chunks that do not cross a block's end."""
    data, at, record = path.read_bytes(), FILE_HEADER, b""
    while at + CHUNK_HEADER <= len(data):
        if (room := -at % BLOCK) < CHUNK_HEADER:
            at += room
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        at += CHUNK_HEADER + length
        record += data[at - length : at]
        if kind in (WHOLE, LAST):
            yield Record.FromString(record)
            record = b""


class Peer(Logger):
    cpu_elsewhere = staticmethod(children_cpu)

    def __enter__(self):
        os.environ.update(
            {f"WANDB_{kind}DIR": str(self.folder) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
        )
        off = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
        self.run = wandb.init(settings=wandb.Settings(console="off", disable_git=True, **off))
        self.run.watch(self.model, log="all", log_freq=HISTOGRAM_INTERVAL)
        return self

    def __exit__(self, *error):
        self.run.finish()

    def log(self, step, loss):
        self.run.log(self.scalars(loss))

    def flush(self):
        self.run.summary.get("loss")  # The service answers once it has dealt with all that came before.

    def check(self, steps):
        (path,) = self.folder.glob("wandb/offline-run-*/*.wandb")
        keys = [item.nested_key or [item.key] for record in records(path) for item in record.history.item]
        assert all(sum(key[0] == name for key in keys) == steps for name in ("loss", *PHASES))
        histograms = sum(key[-1] == "bins" for key in keys)
        assert histograms == self.histograms_in(1) * (steps // HISTOGRAM_INTERVAL)  # It skips step 0.
