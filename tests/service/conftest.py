from tests.backends.conftest import backends  # noqa: F401
