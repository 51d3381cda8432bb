"""Train a small network on scikit-learn's digits: an ordinary PyTorch script."""

import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

EPOCHS = 12


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 16, 3, padding=1)
        self.hidden = nn.Linear(16 * 8 * 8, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, images):
        features = self.conv(images).relu().flatten(1)
        return self.head(self.hidden(features).relu())


def main():
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    training, held_out = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])

    model, criterion = Net(), nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    with tempfile.TemporaryDirectory() as checkpoints:
        for epoch in range(1, EPOCHS + 1):
            model.train()
            for images, labels in DataLoader(training, batch_size=32, shuffle=True):
                optimizer.zero_grad()
                criterion(model(images), labels).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 5.0)
                optimizer.step()
            schedule.step()
            torch.save(model.state_dict(), Path(checkpoints) / "last.pt")

            model.eval()
            loss = correct = 0
            with torch.no_grad():
                for images, labels in DataLoader(held_out, batch_size=128):
                    logits = model(images)
                    loss += criterion(logits, labels).item() * len(labels)
                    correct += (logits.argmax(1) == labels).sum().item()
            if epoch % 4 == 0:
                loss, accuracy = loss / len(held_out), correct / len(held_out)
                print(f"epoch {epoch:2}: loss {loss:.3f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
