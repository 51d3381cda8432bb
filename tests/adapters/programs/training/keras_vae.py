"""A variational autoencoder with its own `train_step`, `test_step` and trackers."""

import json

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
images = (load_digits().data / 16).astype("float32")


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, mean, log_variance):
        return mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)


pixels = keras.Input((64,))
hidden = layers.Dense(32, activation="relu")(pixels)
mean, log_variance = layers.Dense(2, name="mean")(hidden), layers.Dense(2, name="log_variance")(hidden)
encoder = keras.Model(pixels, [mean, log_variance, Sampling()(mean, log_variance)], name="encoder")
decoder = keras.Sequential(
    [keras.Input((2,)), layers.Dense(32, activation="relu"), layers.Dense(64, activation="sigmoid")]
)


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.trackers = [keras.metrics.Mean(name=name) for name in ("total_loss", "error", "kl")]
        self.latest = tf.Variable(0.0, trainable=False)

    def terms(self, batch):
        mean, log_variance, code = self.encoder(batch)
        error = 64 * ops.mean(keras.losses.binary_crossentropy(batch, self.decoder(code)))
        kl = ops.mean(ops.sum(ops.square(mean) + ops.exp(log_variance) - 1 - log_variance, axis=1)) / 2
        return error + kl, error, kl

    def track(self, terms):
        self.latest.assign(terms[0])
        for tracker, term in zip(self.trackers, terms, strict=True):
            tracker.update_state(term)
        return dict(zip(("loss", "error", "kl"), [each.result() for each in self.trackers], strict=True))

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            terms = self.terms(batch)
        self.optimizer.apply(tape.gradient(terms[0], self.trainable_weights), self.trainable_weights)
        return self.track(terms)

    def test_step(self, batch):
        return self.track(self.terms(batch))


losses, eval_losses = [], []
vae = VAE()
vae.compile(optimizer=keras.optimizers.Adam(3e-3))
log = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: losses.append(float(vae.latest)))
log.on_test_batch_end = lambda *_, **__: eval_losses.append(float(vae.latest))
vae.fit(images[:640], epochs=3, batch_size=32, callbacks=[log], verbose=0)
vae.evaluate(images[640:768], batch_size=32, callbacks=[log], verbose=0)
codes = encoder.predict(images[:96], verbose=0)[0]
steps = {"train": len(losses), "eval": len(eval_losses), "predict": 3}
result = np.sum(codes).item()
print(
    json.dumps(
        {"steps": steps, "losses": losses, "eval_losses": eval_losses, "batch_size": 32, "result": result}
    )
)
