"""A GAN as a `keras.Model` with its own `train_step`, two optimizers and a callback that draws samples."""

import json

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
LATENT, EPOCHS = 4, 3
points = np.random.normal(1.0, 0.5, (320, 2)).astype("float32")
dataset = tf.data.Dataset.from_tensor_slices(points).shuffle(320, seed=0).batch(32)


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential(
            [keras.Input((LATENT,)), layers.Dense(16), layers.LeakyReLU(0.2), layers.Dense(2)],
            name="generator",
        )
        self.critic = keras.Sequential(
            [keras.Input((2,)), layers.Dense(16), layers.LeakyReLU(0.2), layers.Dense(1)], name="critic"
        )
        self.seeds = keras.random.SeedGenerator(1)
        self.d_loss, self.g_loss = keras.metrics.Mean(name="d_loss"), keras.metrics.Mean(name="g_loss")
        self.latest = tf.Variable(0.0, trainable=False)

    @property
    def metrics(self):
        return [self.d_loss, self.g_loss]

    def compile(self, d_optimizer, g_optimizer, loss_fn):
        super().compile()
        self.d_optimizer, self.g_optimizer, self.loss_fn = d_optimizer, g_optimizer, loss_fn

    def train_step(self, real):
        size = tf.shape(real)[0]
        fake = self.generator(keras.random.normal((size, LATENT), seed=self.seeds))
        labels = tf.concat([tf.zeros((size, 1)), tf.ones((size, 1))], 0)
        with tf.GradientTape() as tape:
            d_loss = self.loss_fn(labels, self.critic(tf.concat([fake, real], 0)))
        weights = self.critic.trainable_weights
        self.d_optimizer.apply_gradients(zip(tape.gradient(d_loss, weights), weights, strict=True))

        noise = keras.random.normal((size, LATENT), seed=self.seeds)
        with tf.GradientTape() as tape:
            g_loss = self.loss_fn(tf.ones((size, 1)), self.critic(self.generator(noise)))
        weights = self.generator.trainable_weights
        self.g_optimizer.apply_gradients(zip(tape.gradient(g_loss, weights), weights, strict=True))

        self.d_loss.update_state(d_loss)
        self.g_loss.update_state(g_loss)
        self.latest.assign(d_loss + g_loss)
        return {"d_loss": self.d_loss.result(), "g_loss": self.g_loss.result()}


class Monitor(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        losses.append(float(self.model.latest))

    def on_epoch_end(self, epoch, logs=None):
        samples.append(self.model.generator(tf.ones((3, LATENT))).numpy().tolist())


losses, samples = [], []
gan = GAN()
gan.compile(
    keras.optimizers.Adam(1e-3),
    keras.optimizers.Adam(1e-3),
    keras.losses.BinaryCrossentropy(from_logits=True),
)
gan.fit(dataset, epochs=EPOCHS, callbacks=[Monitor()], shuffle=False, verbose=0)
print(json.dumps({"steps": {"train": len(losses)}, "losses": losses, "batch_size": 32, "result": samples}))
