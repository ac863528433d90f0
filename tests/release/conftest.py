from tests.training.conftest import launcher  # noqa: F401
