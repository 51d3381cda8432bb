"""Keras, and what TensorFlow's adapter shares with it.

The way of a value: `taps` and `probes` see it, and make a note of it (`notes`). Compiled code gives its
notes out by `functions`, `packing` and `on_jax`. `hearing` hands them to the listener, which under Keras's
own loops is a `Fitting`. That adds them up on the step's `sheet`, and `capture` reads the tensors that
are due.
"""
