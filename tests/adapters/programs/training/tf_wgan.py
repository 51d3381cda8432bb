"""A Wasserstein GAN with a gradient penalty: three updates of the critic for each of the generator."""

import json

import keras
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
generator = keras.Sequential([keras.Input((4,)), layers.Dense(16, activation="relu"), layers.Dense(2)])
critic = keras.Sequential([keras.Input((2,)), layers.Dense(16, activation="relu"), layers.Dense(1)])
g_optimizer, d_optimizer = keras.optimizers.Adam(1e-3, 0.5), keras.optimizers.Adam(1e-3, 0.5)


@tf.function
def train_critic(real):
    with tf.GradientTape() as tape:
        fake = generator(tf.random.normal((32, 4)))
        mixed = real + tf.random.uniform((32, 1)) * (fake - real)
        with tf.GradientTape() as inner:
            inner.watch(mixed)
            scores = critic(mixed)
        penalty = tf.reduce_mean((tf.norm(inner.gradient(scores, mixed), axis=1) - 1) ** 2)
        loss = tf.reduce_mean(critic(fake) - critic(real)) + 10 * penalty
    d_optimizer.apply(tape.gradient(loss, critic.trainable_weights), critic.trainable_weights)
    return loss


@tf.function
def train_generator():
    with tf.GradientTape() as tape:
        loss = -tf.reduce_mean(critic(generator(tf.random.normal((32, 4)))))
    g_optimizer.apply(tape.gradient(loss, generator.trainable_weights), generator.trainable_weights)
    return loss


losses = []
for index, real in enumerate(tf.data.Dataset.from_tensor_slices(tf.random.normal((960, 2), 1.0)).batch(32)):
    losses.append(float(train_critic(real)))
    if index % 3 == 2:
        losses[-1] += float(train_generator())

print(json.dumps({"steps": {"train": len(losses)}, "losses": losses, "batch_size": 32, "result": losses}))
