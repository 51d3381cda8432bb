"""TensorFlow. It builds on Keras's adapter, whose notes it carries and hears.

`graphs` and `lean` bring notes out of a `tf.function`. Outside Keras's loops, `tape_loop` hears them and
finds the steps, with `turns` for several optimizers, `inference` for calls outside any tape, and `replicas`.
"""
