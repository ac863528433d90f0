import re
from pathlib import Path

from zswarm.wire import limits, schema, transfer, values, weights

UNITS = {"": 1, "s": 1, "days": 86400, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def test_the_manual_states_every_limit_with_its_value():
    page = (Path(__file__).parents[2] / "docs" / "security.md").read_text()
    rows = re.findall(r"^\| `(MAX_\w+)` \| ([\d,]+) ?(\w*) \|", page, re.MULTILINE)
    stated = {name: int(number.replace(",", "")) * UNITS[unit] for name, number, unit in rows}
    constants = vars(limits) | vars(schema) | vars(values) | vars(weights)
    actual = {name: value for name, value in constants.items() if name.startswith("MAX_")}
    actual |= {name: getattr(transfer, name) for name in stated.keys() & vars(transfer).keys()}
    assert stated == actual
