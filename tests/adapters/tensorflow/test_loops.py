import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import otel_ml
from otel_ml.testing import capture
from tests.adapters.keras.models import GRADIENT, assert_descent, data, descend, layers

RAW = {"collections": ["weights", "gradients"], "save_interval": 1}
KERNEL = "weights/hidden/kernel:0"
WAYS = {
    "eager": lambda function: function,
    "graph": tf.function,
    "xla": tf.function(jit_compile=True),
    "nested": lambda function: tf.function(lambda x, y, inner=tf.function(function): inner(x, y)),  # noqa: B008
}
both_ways = pytest.mark.parametrize("compiled", [WAYS["eager"], tf.function], ids=["eager", "graph"])


@pytest.fixture
def model():
    gc.collect()  # Of earlier tests' optimizers.
    return keras.Sequential([keras.Input((4,)), *layers()])


def batches(samples=12):
    return tf.data.Dataset.from_tensor_slices(data(samples)).batch(4)


def backward(model, x, y, share=1):
    with tf.GradientTape() as tape:
        loss = keras.losses.MeanSquaredError()(y, model(x, training=True)) / share
    return loss, tape.gradient(loss, model.trainable_variables)


def stepper(model):
    optimizer = keras.optimizers.SGD(0.125)
    optimizer.build(model.trainable_variables)

    def step(x, y):
        loss, gradients = backward(model, x, y)
        optimizer.apply(gradients)
        return loss

    return step


@pytest.mark.parametrize("compiled", WAYS.values(), ids=WAYS)
def test_steps_losses_weights_and_gradients(record, model, compiled):
    steps = descend(model.get_weights(), 12)
    with record(**RAW) as recorded:
        step = compiled(stepper(model))
        losses = [float(step(x, y)) for x, y in batches()]
    assert_descent(recorded, steps, KERNEL)
    assert (recorded.values("loss"), recorded.values("batch_size")) == (losses, [4] * 3)
    eager = compiled is WAYS["eager"]
    assert set(recorded.phases()) == {
        "data",
        "other",
        *(("forward", "backward", "optimizer") if eager else ()),
    }
    assert eager or step.experimental_get_tracing_count() == 1


@pytest.mark.parametrize("source", [batches, lambda: iter(batches())], ids=["dataset", "iterator"])
def test_a_loop_inside_the_function(record, model, source):
    steps, step = descend(model.get_weights(), 12), stepper(model)

    @tf.function
    def epoch(dataset):
        for x, y in dataset:
            step(x, y)

    with record(**RAW) as recorded:
        epoch(source())
    assert_descent(recorded, steps, KERNEL)


@both_ways
def test_updates_by_hand(record, model, compiled):
    @compiled
    def step(x, y):
        for variable, gradient in zip(model.trainable_variables, backward(model, x, y)[1], strict=True):
            variable.assign_sub(0.125 * gradient)

    steps = descend(model.get_weights(), 12)
    with record(**RAW) as recorded:
        for x, y in batches():
            step(x, y)
    assert_descent(recorded, steps, KERNEL)


@both_ways
def test_accumulation(record, model, compiled):
    steps, optimizer = descend(model.get_weights(), 16, size=8), keras.optimizers.SGD(0.125)
    micro, held = compiled(lambda x, y: backward(model, x, y, share=2)[1]), []
    with record(**RAW) as recorded:
        for x, y in batches(20):
            held.append(micro(x, y))
            if len(held) == 2:
                optimizer.apply([a + b for a, b in zip(*held, strict=True)], model.trainable_variables)
                held.clear()
    assert_descent(recorded, steps, KERNEL)
    assert recorded.values("batch_size") == [8, 8]


@both_ways
def test_optimizers_that_take_turns_share_a_step(record, model, compiled):
    with record() as recorded:
        other = keras.Sequential([keras.Input((4,)), *layers()])
        first, second = compiled(stepper(model)), compiled(stepper(other))
        losses = [float(first(x, y)) + float(second(x, y)) for x, y in batches(16)]
    assert recorded.values("loss") == losses
    assert {GRADIENT, "gradients/hidden/kernel#2Grad"} <= set(recorded.run.summary_names())


@both_ways
def test_an_idle_optimizer_joins_no_steps(record, model, compiled):
    steps = descend(model.get_weights(), 12)
    with record(**RAW) as recorded:
        _idle, step = keras.optimizers.SGD(), compiled(stepper(model))
        for x, y in batches():
            step(x, y)
    assert_descent(recorded, steps, KERNEL)


@both_ways
def test_steps_marked_by_hand(record, model, compiled):
    steps, step = descend(model.get_weights(), 12), compiled(stepper(model))
    with record(**RAW) as recorded:
        otel_ml.watch(model)
        for x, y in otel_ml.steps(batches()):
            otel_ml.save_scalar("mine", step(x, y))
    assert_descent(recorded, steps, KERNEL)
    assert recorded.values("mine") == recorded.values("loss")
    assert (recorded.phases()["data"] > 0).all()


@pytest.fixture(params=["alone", "beside an idle optimizer"])
def company(request, model):
    return None if request.param == "alone" else stepper(model)


@both_ways
def test_evaluation_is_not_charged_to_training(record, model, compiled, company):
    step, score = (
        compiled(stepper(model)),
        compiled(lambda x, y: keras.losses.MeanSquaredError()(y, model(x))),
    )
    with record() as recorded:
        scores = []
        for x, y in batches():
            step(x, y)
            scores.append(float(score(x, y)))
    assert recorded.counts == {"train": 3, "eval": 3}
    assert recorded.values("loss", "eval") == scores


def test_a_wait_for_data_is_the_next_steps(model, company):
    def slowly():
        for batch in zip(*(np.split(each, 3) for each in data(12)), strict=True):
            captured.advance(1)
            yield batch

    with capture() as captured:
        step = tf.function(stepper(model))
        for x, y in slowly():
            step(x, y)
    assert [step["duration"] for step in captured.steps()[1:]] == [1, 1]


@both_ways
def test_a_model_that_only_serves_has_a_step_for_each_call(record, model, compiled):
    serve, x = compiled(lambda x: model(x)), tf.constant(data(12)[0])
    with record(collections=["weights", "outputs"]) as recorded:
        for size in (4, 2, 4):
            with otel_ml.component("request"):
                serve(x[:size])
    assert (recorded.counts, recorded.values("batch_size", "predict")) == ({"predict": 3}, [4, 2, 4])
    np.testing.assert_array_equal(recorded.run.tensor(KERNEL).value(0, "predict"), model.get_weights()[0])
    requests = {span["spanId"] for span in recorded.spans if span["name"] == "request"}
    assert {span["parentSpanId"] for span in recorded.spans if span["name"] == "predict step"} == requests


def test_building_and_preparing_data_are_no_prediction(record):
    unbuilt, rescale = (
        keras.Sequential(layers()),
        keras.Sequential([keras.Input((4,)), keras.layers.Rescaling(2)]),
    )
    with record() as recorded:
        unbuilt(rescale(data(4)[0]))
        unbuilt(keras.Input((4,)))
        unbuilt(data(4)[0], training=True)
    assert not recorded.folder.exists()


def test_two_models_on_one_batch_make_one_step_with_its_loss(record, model):
    decoder = keras.Sequential([keras.Input(model.output_shape[1:]), keras.layers.Dense(4)])
    with record() as recorded:
        scores = [float(keras.losses.MeanSquaredError()(x, decoder(model(x)))) for x, _ in batches()]
    assert (recorded.counts, recorded.values("loss", "eval")) == ({"eval": 3}, scores)


@both_ways
@pytest.mark.parametrize("acts", [3, 20])
def test_acting_is_not_charged_to_training_but_a_target_is(model, compiled, company, acts):
    class Slow(keras.layers.Dense):
        def call(self, x):
            captured.advance(1)
            return super().call(x)

    slow, (x, y) = keras.Sequential([keras.Input((4,)), Slow(1)]), data(4)
    with capture() as captured:
        step = compiled(stepper(model))
        step(x, y)
        for _ in range(3):
            for _ in range(acts):
                slow(x[:1])
            slow(x)
            step(x, y)
    assert [each["duration"] for each in captured.steps("predict")] == [1] * 3 * acts
    assert [each["duration"] for each in captured.steps()] == [0, 1, 1, 1]


@both_ways
def test_an_optimizer_that_takes_over_the_same_weights_shares_no_step(record, model, compiled):
    with record() as recorded:
        first, second = compiled(stepper(model)), compiled(stepper(model))
        losses = [float(step(x, y)) for step in (first, second) for x, y in batches()]
    assert recorded.values("loss") == losses


def test_a_checkpoint_between_epochs_is_a_phase_of_the_next_step(model, company, tmp_path):
    class Slow(tf.train.Checkpoint):
        def _write(self, *args, **kwargs):
            captured.advance(2)
            return super()._write(*args, **kwargs)

    with capture() as captured:
        step = stepper(model)
        for _ in range(2):
            for x, y in batches(8):
                step(x, y)
            Slow(model=model).save(str(tmp_path / "model"))
            captured.advance(60)
    assert [each["phases"].get("checkpoint") for each in captured.steps()] == [None, None, 2, None]
    assert [each["duration"] for each in captured.steps()] == [0, 0, 2, 0]


def test_gradients_of_inputs_are_no_training(record, model):
    x = tf.constant(data(4)[0])
    with record() as recorded:
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = model(x)
        tape.gradient(output, x)
    assert not recorded.folder.exists()


@both_ways
def test_summaries(record, model, compiled, tmp_path):
    writer, train = tf.summary.create_file_writer(str(tmp_path / "board")), stepper(model)

    @compiled
    def step(x, y):
        loss = train(x, y)
        with writer.as_default(step=0):
            tf.summary.scalar("doubled", 2 * loss)
            tf.summary.scalar("loss", -loss)
            with tf.summary.record_if(False):
                tf.summary.scalar("silent", loss)

    with record() as recorded:
        for x, y in batches():
            step(x, y)
    losses = recorded.values("loss")
    assert set(recorded.run.tensor_names(collection="tensorflow_summaries")) == {"doubled", "summaries/loss"}
    assert recorded.values("doubled") == [2 * each for each in losses]
    assert recorded.run.tensor("summaries/loss").value(2, "train") == -losses[2]


@both_ways
def test_summaries_are_named_with_their_scopes(record, model, compiled):
    train = stepper(model)

    @compiled
    def step(x, y):
        train(x, y)
        for value, scope in enumerate(("generator", "critic")):
            with tf.name_scope(scope):
                tf.summary.scalar("loss", value, step=0)

    with record() as recorded:
        step(*data(4))
    assert (recorded.values("generator/loss"), recorded.values("critic/loss")) == ([0], [1])


@both_ways
def test_a_gradient_inside_the_loss_is_no_second_loss(record, model, compiled):
    optimizer, variables = keras.optimizers.SGD(0.001), model.trainable_variables

    @compiled
    def step(x, y):
        with tf.GradientTape() as tape:
            loss, inner = backward(model, x, y)
            loss += tf.linalg.global_norm(inner)
        optimizer.apply(gradients := tape.gradient(loss, variables), variables)
        return loss, gradients[0]

    with record(**RAW) as recorded:
        results = [step(x, y) for x, y in batches()]
    assert recorded.values("loss") == [float(loss) for loss, _ in results]
    np.testing.assert_array_equal(recorded.run.tensor(GRADIENT).value(2, "train"), results[2][1])


def test_a_loss_of_other_variables_counts_though_a_tape_recorded_it(record):
    first, second, optimizer = tf.Variable(1.0), tf.Variable(2.0), keras.optimizers.SGD()
    with record() as recorded:
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                one, other = first**2, second**2
            gradients = [inner.gradient(one, first)]
        optimizer.apply([*gradients, outer.gradient(other, second)], [first, second])
    assert recorded.values("loss") == [5]


def test_one_example_of_a_vectorized_map_is_not_taken_for_the_batch(record, model):
    optimizer = keras.optimizers.SGD(0.125)

    @tf.function
    def step(x, y):
        each = tf.vectorized_map(lambda pair: backward(model, *pair)[1], (x[:, None], y[:, None]))
        optimizer.apply([tf.reduce_mean(gradient, 0) for gradient in each], model.trainable_variables)

    ((_, _, gradient),) = descend(model.get_weights(), 4)
    with record(**RAW) as recorded:
        step(*data(4))
    assert (recorded.counts, recorded.values("loss")) == ({"train": 1}, [])
    np.testing.assert_allclose(recorded.run.tensor(GRADIENT).value(0, "train"), gradient, atol=1e-5)


def test_the_call_that_finds_the_data_at_its_end_is_no_step(record, model, company):
    train, iterator = stepper(model), iter(batches())
    step = tf.function(lambda: train(*next(iterator)))
    with record() as recorded:
        losses = [float(step()) for _ in range(3)]
        with pytest.raises(tf.errors.OutOfRangeError):
            step()
    assert (recorded.counts, recorded.values("loss")) == ({"train": 3}, losses)


def test_a_bare_concrete_function_says_why_it_has_no_loss(record, model, company, warnings_said):
    with record() as recorded:
        step = tf.function(stepper(model)).get_concrete_function(*batches().element_spec)
        assert not warnings_said()
        gc.collect()  # Of its optimizer.
        for x, y in batches():
            step(x, y)
    (warning,) = warnings_said()
    assert "get_concrete_function" in warning
    assert (recorded.counts, len(step.outputs)) == ({"train": 3}, 1)


def test_a_function_that_trained_can_be_saved(record, tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(3.0)

    @tf.function(input_signature=[tf.TensorSpec(())])
    def train(x):
        with tf.GradientTape() as tape:
            loss = (module.weight * x) ** 2
        module.weight.assign_sub(0.25 * tape.gradient(loss, module.weight))
        return {"loss": loss}

    module.train = train
    with record():
        train(1.0)
        tf.saved_model.save(
            module, str(tmp_path / "saved"), signatures={"train": train.get_concrete_function()}
        )
    loaded = tf.saved_model.load(str(tmp_path / "saved"))
    assert loaded.signatures["train"](x=tf.constant(1.0)) == {"loss": 2.25}
    assert loaded.train(1.0) == {"loss": 0.5625}
    assert train(1.0) == {"loss": 2.25}


def test_a_function_is_recorded_by_a_later_run_without_a_retrace(record, model):
    step, (x, y) = tf.function(stepper(model)), data(4)
    with record():
        step(x, y)
    step(x, y)
    with record() as recorded:
        loss = float(step(x, y))
    assert (recorded.values("loss"), step.experimental_get_tracing_count()) == ([loss], 1)


def test_a_collection_takes_tensors_and_variables(record):
    mine, first, second, table = otel_ml.Collection("mine"), tf.Variable(1.0), tf.Variable(2.0), tf.range(3.0)
    mine.add_tensor([first, second, first])
    mine.add_tensor(table, "table")
    with pytest.raises(TypeError, match="pass one as `name`"):
        mine.add_tensor(table)
    with record(collections=[mine]) as recorded, otel_ml.step():
        pass
    values = {name: recorded.run.tensor(name).value(0).tolist() for name in mine.tensor_names}
    assert values == {"Variable:0": 1, "Variable:0#2": 2, "table": [0, 1, 2]}


def test_a_watched_module_is_read_in_steps_marked_by_hand(record):
    module = tf.Module()
    module.weight = tf.Variable([1.0, 2.0], name="weight")
    with record() as recorded:
        otel_ml.watch(module, "mine")
        with otel_ml.step():
            pass
    assert recorded.summary("weights/mine_weight:0").max == 2
