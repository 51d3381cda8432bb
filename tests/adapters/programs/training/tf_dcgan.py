"""A GAN in one `tf.function` with two tapes, a checkpoint each epoch, and samples drawn in between."""

import json

import tensorflow as tf
from sklearn.datasets import load_digits
from tensorflow.keras import layers

tf.keras.utils.set_random_seed(0)
images = (load_digits().images[:320, ..., None] / 8 - 1).astype("float32")
dataset = tf.data.Dataset.from_tensor_slices(images).shuffle(320).batch(32)
generator = tf.keras.Sequential(
    [
        layers.Dense(4 * 4 * 8, use_bias=False),
        layers.BatchNormalization(),
        layers.LeakyReLU(),
        layers.Reshape((4, 4, 8)),
        layers.Conv2DTranspose(1, 3, strides=2, padding="same", activation="tanh"),
    ]
)
critic = tf.keras.Sequential(
    [
        layers.Conv2D(8, 3, strides=2),
        layers.LeakyReLU(),
        layers.Dropout(0.3),
        layers.Flatten(),
        layers.Dense(1),
    ]
)
print(critic(generator(tf.random.normal([1, 10]), training=False)))  # A look before training.
entropy = tf.keras.losses.BinaryCrossentropy(from_logits=True)
g_optimizer, d_optimizer = tf.keras.optimizers.Adam(1e-3), tf.keras.optimizers.Adam(1e-3)
checkpoint = tf.train.Checkpoint(generator=generator, critic=critic)


@tf.function
def train_step(real):
    with tf.GradientTape() as g_tape, tf.GradientTape() as d_tape:
        fake = generator(tf.random.normal([32, 10]), training=True)
        of_real, of_fake = critic(real, training=True), critic(fake, training=True)
        g_loss = entropy(tf.ones_like(of_fake), of_fake)
        d_loss = entropy(tf.ones_like(of_real), of_real) + entropy(tf.zeros_like(of_fake), of_fake)
    g_gradients = g_tape.gradient(g_loss, generator.trainable_variables)
    d_gradients = d_tape.gradient(d_loss, critic.trainable_variables)
    g_optimizer.apply_gradients(zip(g_gradients, generator.trainable_variables, strict=True))
    d_optimizer.apply_gradients(zip(d_gradients, critic.trainable_variables, strict=True))
    return g_loss, d_loss


losses, seed = [], tf.random.normal([4, 10])
for _ in range(3):
    for batch in dataset:
        losses.append(sum(map(float, train_step(batch))))
    samples = generator(seed, training=False)
    checkpoint.save("checkpoints/gan")

truth = {
    "steps": {"train": len(losses), "predict": 3},
    "losses": losses,
    "batch_size": 32,
    "phases": ["data", "checkpoint"],
}
print(json.dumps(truth | {"result": float(tf.reduce_sum(samples))}))
