"""Turn a stored run back into spans and points."""
