"""TensorBoard, through PyTorch's writer."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from peers import PHASES, Logger


class Peer(Logger):
    def __enter__(self):
        self.writer = SummaryWriter(self.folder)
        return self

    def __exit__(self, *error):
        self.writer.close()

    def log(self, step, loss):
        for name, value in self.scalars(loss).items():
            self.writer.add_scalar(name, value, step)
        for name, tensor in self.tensors(step):
            self.writer.add_histogram(name, tensor, step)

    def flush(self):
        self.writer.flush()

    def check(self, steps):
        events = EventAccumulator(str(self.folder), {"scalars": 0, "histograms": 0}).Reload()
        assert all(len(events.Scalars(name)) == steps for name in ("loss", *PHASES))
        histograms = sum(len(events.Histograms(name)) for name in events.Tags()["histograms"])
        assert histograms == self.histograms_in(steps)
