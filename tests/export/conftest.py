from tests.optim.conftest import yard  # noqa: F401
