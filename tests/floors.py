"""Writes the floors of setup.cfg as requirements for pip or uv: `floors.py FILE`.

A resolver that is merely asked for the lowest versions passes over a floor that is awkward for it.
"""

import configparser
import sys
from pathlib import Path

if __name__ == "__main__":
    config = configparser.ConfigParser()
    config.read(Path(__file__).parents[1] / "setup.cfg")
    ranges = config["options"]["install_requires"] + config["options.extras_require"]["examples"]
    Path(sys.argv[1]).write_text(ranges.replace(">=", "==") + "\n")
