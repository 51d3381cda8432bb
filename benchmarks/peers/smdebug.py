"""smdebug's PyTorch hook: the loss, and histograms with no raw tensors. It times phases only on SageMaker."""

import os

os.environ.update(SMDEBUG_LOG_LEVEL="off", AWS_EC2_METADATA_DISABLED="true")

import smdebug.pytorch as smd
from smdebug.core.tfevent.event_file_reader import EventFileReader

from peers import HISTOGRAM_INTERVAL, Tool

TENSORS = ("weights", "biases", "gradients")


def values(folder):
    for path in folder.rglob("*.tfevents*"):
        for _, summary in EventFileReader(str(path)).read_summaries(check=False):
            yield from summary.value


class Peer(Tool):
    def __enter__(self):
        self.hook = smd.Hook(
            str(self.folder / "run"),
            export_tensorboard=True,
            tensorboard_dir=str(self.folder / "tensorboard"),
            save_config=smd.SaveConfig(save_interval=HISTOGRAM_INTERVAL),
            include_collections=["losses", *TENSORS],
        )
        self.hook.get_collection("losses").save_config = smd.SaveConfig(save_interval=1)
        for name in TENSORS:
            self.hook.get_collection(name).reduction_config = smd.ReductionConfig(save_shape=True)
        self.hook.register_module(self.model)
        self.hook.register_loss(self.criterion)
        return self

    def __exit__(self, *error):
        self.hook.close()

    def check(self, steps):
        assert sum("Loss_output" in value.tag for value in values(self.folder / "run/events")) == steps
        histograms = sum(value.HasField("histo") for value in values(self.folder / "tensorboard"))
        assert histograms == self.histograms_in(steps)
