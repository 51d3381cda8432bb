"""Train and evaluate a canned Estimator on scikit-learn's digits: an ordinary TensorFlow 2.15 script."""

import tempfile

import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

STEPS = 400


def main():
    pixels, labels = load_digits(return_X_y=True)
    x, held_out_x, y, held_out_y = train_test_split(pixels / 16, labels, test_size=0.2, random_state=0)

    def training():
        return tf.data.Dataset.from_tensor_slices(({"pixels": x}, y)).shuffle(len(x)).repeat().batch(32)

    def held_out():
        return tf.data.Dataset.from_tensor_slices(({"pixels": held_out_x}, held_out_y)).batch(128)

    with tempfile.TemporaryDirectory() as folder:
        classifier = tf.estimator.DNNClassifier(
            hidden_units=[64],
            feature_columns=[tf.feature_column.numeric_column("pixels", shape=64)],
            n_classes=10,
            optimizer=lambda: tf.keras.optimizers.legacy.Adam(0.01),
            config=tf.estimator.RunConfig(folder, tf_random_seed=0, save_checkpoints_steps=STEPS // 2),
        )
        metrics, _ = tf.estimator.train_and_evaluate(
            classifier,
            tf.estimator.TrainSpec(training, max_steps=STEPS),
            tf.estimator.EvalSpec(held_out, throttle_secs=0),
        )
    print(f"loss {metrics['loss']:.3f}, accuracy {metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
