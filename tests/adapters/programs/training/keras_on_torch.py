"""Keras's layers and optimizer in a PyTorch loop."""

import json
import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch

keras.utils.set_random_seed(0)
x = torch.randn(320, 4)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True)), batch_size=32)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
optimizer, loss_fn, losses = keras.optimizers.Adam(1e-2), keras.losses.MeanSquaredError(), []

for _ in range(3):
    for batch, wanted in loader:
        loss = loss_fn(wanted, model(batch))
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            optimizer.apply([each.value.grad for each in model.trainable_weights], model.trainable_weights)
        losses.append(loss.item())

print(json.dumps({"steps": {"train": len(losses)}, "losses": losses, "batch_size": 32, "result": losses}))
