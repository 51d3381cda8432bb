"""One adapter for each framework, and the hooks that start them."""
