"""Fit a line with NumPy, mark the steps by hand, and read the run back."""

import numpy as np

import otel_ml

random = np.random.default_rng(0)
truth = np.array([2.0, -3.0, 0.5])


def batches(count):
    for _ in range(count):
        inputs = random.normal(size=(64, 3))
        yield inputs, inputs @ truth + random.normal(scale=0.1, size=64)


weights = np.zeros(3)

# The weights are saved raw. The gradients, not being named here, are only summarised.
with otel_ml.init(collections=["weights"], save_interval=20) as session:
    folder = session.out_dir
    for inputs, targets in otel_ml.steps(batches(101)):
        with otel_ml.phase("forward"):
            errors = inputs @ weights - targets
        with otel_ml.phase("backward"):
            gradient = 2 * inputs.T @ errors / len(errors)

        otel_ml.save_scalar("loss", np.mean(errors**2))
        otel_ml.save_tensor("line.weight", weights, collection="weights")
        otel_ml.save_tensor("gradient/line.weight", gradient, collection="gradients")

        with otel_ml.phase("optimizer"):
            weights -= 0.05 * gradient

run = otel_ml.open_run(folder)
steps, losses = run.scalars("loss")
print(f"{len(steps)} steps, phases: {', '.join(run.step_table('train').phases)}")
print("step     loss  gradient l2  weights")
for step in run.steps(mode="train"):
    norm = run.tensor("gradient/line.weight").summary(step, mode="train").l2
    values = run.tensor("line.weight").value(step, mode="train")
    print(f"{step:4} {losses[step]:8.4f} {norm:12.4f} ", *(f"{value:6.3f}" for value in values))
