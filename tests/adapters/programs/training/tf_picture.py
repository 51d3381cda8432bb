"""What is trained is a picture: its features in a frozen network are made to match some others'."""

import json

import keras
import tensorflow as tf

keras.utils.set_random_seed(0)
network = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Conv2D(4, 3, activation="tanh")])
network.trainable = False
wanted = tf.reduce_mean(network(tf.random.uniform((3, 8, 8, 1))), 0)
picture, optimizer = tf.Variable(tf.fill((1, 8, 8, 1), 0.5)), keras.optimizers.Adam(0.02)


@tf.function
def improve():
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((network(picture) - wanted) ** 2)
    optimizer.apply_gradients([(tape.gradient(loss, picture), picture)])
    picture.assign(tf.clip_by_value(picture, 0, 1))
    return loss


losses = [float(improve()) for _ in range(25)]
print(json.dumps({"steps": {"train": len(losses), "predict": 1}, "losses": losses, "result": losses}))
