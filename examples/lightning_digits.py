"""Classify scikit-learn's digits: an ordinary Lightning script, with gradient accumulation."""

import tempfile

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        pixels, labels = batch
        loss = F.cross_entropy(self.layers(pixels), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        pixels, labels = batch
        logits = self.layers(pixels)
        self.log("val_loss", F.cross_entropy(logits, labels))
        self.log("val_accuracy", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def main():
    torch.manual_seed(0)
    digits = load_digits()
    samples = TensorDataset(torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target))
    training, held_out = random_split(samples, [0.8, 0.2])

    with tempfile.TemporaryDirectory() as checkpoints:
        trainer = L.Trainer(
            max_epochs=8,
            accumulate_grad_batches=2,
            gradient_clip_val=5.0,
            default_root_dir=checkpoints,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Classifier(), DataLoader(training, 32, shuffle=True), DataLoader(held_out, 128))
    print(f"{trainer.global_step} steps, accuracy {trainer.callback_metrics['val_accuracy']:.1%}")


if __name__ == "__main__":
    main()
