"""Getting spans and points to a backend: where it is, in what order it takes them, and why it may not."""
