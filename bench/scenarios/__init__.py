"""Each module here registers its scenarios with `bench.harness.scenario`."""


def amount(floats: int) -> str:
    """A payload as titles state it."""
    if floats >= 1_000_000:
        return f"{floats / 1e6:g}M floats"
    return f"{floats / 1e3:g}k floats"
