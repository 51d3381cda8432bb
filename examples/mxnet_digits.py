"""Train a small Gluon network on scikit-learn's digits: an ordinary MXNet script."""

import tempfile

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

EPOCHS = 8


def main():
    mx.random.seed(0)
    np.random.seed(0)
    pixels, labels = load_digits(return_X_y=True)
    x, held_out_x, y, held_out_y = train_test_split((pixels / 16).astype("float32"), labels, test_size=0.2)
    training = gluon.data.DataLoader(gluon.data.ArrayDataset(x, y), batch_size=32, shuffle=True)
    held_out = gluon.data.DataLoader(gluon.data.ArrayDataset(held_out_x, held_out_y), batch_size=128)

    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(64, activation="relu"), gluon.nn.Dense(10))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    criterion = gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01})

    with tempfile.TemporaryDirectory() as checkpoints:
        for epoch in range(1, EPOCHS + 1):
            for images, digits in training:
                with autograd.record():
                    loss = criterion(net(images), digits)
                loss.backward()
                trainer.step(len(images))
            net.save_parameters(f"{checkpoints}/last.params")

            accuracy = mx.metric.Accuracy()
            for images, digits in held_out:
                accuracy.update(digits, net(images))
            if epoch % 4 == 0:
                print(f"epoch {epoch}: accuracy {accuracy.get()[1]:.1%}")


if __name__ == "__main__":
    main()
