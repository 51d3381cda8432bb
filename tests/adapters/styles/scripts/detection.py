"""A detector's conventions: a list of images of many sizes goes in, and a dict of losses comes out."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Conv2d(3, 6, 3), nn.Linear(6, 6)

    def forward(self, images, targets=None):
        found = self.head(torch.stack([self.body(each).mean((1, 2)) for each in images]))
        if targets is None:
            return [{"box": each[:4], "score": each[4:].softmax(0)[1]} for each in found]
        boxes, labels = (torch.stack([each[key] for each in targets]) for key in ("box", "label"))
        return {"box": F.smooth_l1_loss(found[:, :4], boxes), "label": F.cross_entropy(found[:, 4:], labels)}


samples = [
    (torch.randn(3, 6 + n % 3, 7), {"box": torch.rand(4), "label": torch.tensor(1)}) for n in range(40)
]
loader = DataLoader(samples, 4, shuffle=True, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
model = Detector()
optimizer = torch.optim.SGD(model.parameters(), 0.05)
train, evaluated = [], []
for _ in range(3):
    for images, targets in loader:
        loss = sum(model(list(images), targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        train.append(loss.item())
    with torch.no_grad():
        evaluated += [sum(model(list(images), targets).values()).item() for images, targets in loader]

with torch.no_grad():
    model.eval()([samples[0][0], samples[1][0]])
truth = {
    "train": {"loss": train, "batch_size": [4] * 30},
    "eval": {"loss": evaluated},
    "predict": {"batch_size": [2]},
}
print(json.dumps(truth))
