from tests.adapters.keras.models import KERNEL, assert_descent, descend, net
from tests.recorded import Recorded, python

SCRIPT = """
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    import otel_ml
    from tests.adapters.keras.models import data, fit, net

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for way in ("eager", "graph", "fit"):
        with strategy.scope():
            model = net()
            model.optimizer.build(model.trainable_variables)

        def replica(x, y):
            with tf.GradientTape() as tape:
                loss = tf.nn.compute_average_loss((model(x) - y) ** 2, global_batch_size=4)
            model.optimizer.apply(tape.gradient(loss, model.trainable_variables))

        def step(batch):
            strategy.run(replica, batch)

        step = tf.function(step) if way == "graph" else step
        dataset = tf.data.Dataset.from_tensor_slices(data(12)).batch(4)
        with otel_ml.init(way, collections=["weights", "gradients"], save_interval=1):
            if way == "fit":
                fit(model)
            else:
                for batch in strategy.experimental_distribute_dataset(dataset):
                    step(batch)
        del model
"""


def test_two_replicas_make_one_step(tmp_path):
    python(SCRIPT, tmp_path)
    steps = descend(net().get_weights(), 12)
    for way in ("eager", "graph", "fit"):
        recorded = Recorded(tmp_path / way)
        assert_descent(recorded, steps, KERNEL if way == "fit" else "weights/hidden/kernel:0")
        assert recorded.values("batch_size") == [4] * 3
