"""A loop of one's own under Lightning Fabric, in mixed precision and with a metric."""

import json

import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

torch.manual_seed(0)
features = torch.randn(200, 6)
labels = features[:, :3].argmax(1)
fabric = Fabric(accelerator="cpu", precision="bf16-mixed")
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), 2e-2))
loader, held_out = fabric.setup_dataloaders(
    DataLoader(TensorDataset(features[:160], labels[:160]), 8, shuffle=True),
    DataLoader(TensorDataset(features[160:], labels[160:]), 20),
)
accuracy = MulticlassAccuracy(3)
train, evaluated, total = [], [], 0.0
for _ in range(3):
    model.train()
    for index, (x, y) in enumerate(loader):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            loss = F.cross_entropy(model(x), y) / 2
            fabric.backward(loss)
        total += loss.item()
        if index % 2:
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
            train.append(total)
            total = 0.0
    model.eval()
    with torch.no_grad():
        for x, y in held_out:
            logits = model(x)
            evaluated.append(F.cross_entropy(logits, y).item())
            accuracy(logits, y)
    fabric.save("last.ckpt", {"model": model, "optimizer": optimizer})

print(json.dumps({"train": {"loss": train, "batch_size": [16] * 30}, "eval": {"loss": evaluated}}))
