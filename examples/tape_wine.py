"""Tell scikit-learn's three kinds of wine apart, in a TensorFlow loop written by hand."""

import keras
import tensorflow as tf
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

keras.utils.set_random_seed(0)
features, labels = load_wine(return_X_y=True)
x, test_x, y, test_y = train_test_split(features.astype("float32"), labels, test_size=0.25, random_state=0)
x, test_x = ((each - x.mean(0)) / x.std(0) for each in (x, test_x))

model = keras.Sequential(
    [keras.Input((13,)), keras.layers.Dense(16, "relu", name="hidden"), keras.layers.Dense(3, name="head")]
)
optimizer = keras.optimizers.Adam(0.01)
criterion = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = criterion(y, model(x, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


@tf.function
def test_step(x, y):
    logits = model(x)
    return criterion(y, logits), tf.reduce_mean(keras.metrics.sparse_categorical_accuracy(y, logits))


batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(19)
for epoch in range(10):
    for batch in batches:
        train_step(*batch)
    loss, accuracy = test_step(test_x, test_y)
    print(f"epoch {epoch}: test loss {loss:.3f}, accuracy {accuracy:.1%}")
