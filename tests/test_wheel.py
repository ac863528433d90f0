"""What the wheel holds. `make dist-check` goes on to install and run it."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
BUILD = "from setuptools.build_meta import build_wheel; build_wheel('dist')"


def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.cfg"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("bench", "examples", "tests", "zswarm"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    files = [path for path in (tmp_path / "zswarm").rglob("*") if path.is_file()]
    package = {path.relative_to(tmp_path).as_posix() for path in files}

    subprocess.run([sys.executable, "-c", BUILD], cwd=tmp_path, check=True)

    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert held == package
    assert {"zswarm/py.typed", "zswarm/dashboard/static/index.html"} <= held
