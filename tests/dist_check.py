"""Installs zswarm as a wheel, an sdist and a git URL, and runs the demo from each.

`make dist-check` runs this. All three share one new environment outside the checkout, so that torch
installs once. The wheel and the sdist are made of the working tree, and the git URL is of HEAD.
"""

import os
import subprocess
import sys
import tempfile
import threading
import urllib.parse
import urllib.request
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STATIC = ROOT / "zswarm" / "dashboard" / "static"
DEMO_SECONDS = 300
# Nothing may lead back to the checkout, or change the demo's flags.
ENV = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "ZSWARM_"))}


def check_dashboard(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(path):
        with opener.open(urllib.parse.urljoin(url, path), timeout=60) as response:
            return response.read()

    assert b"<title>zswarm" in fetch("")
    assert b"zswarm_peers" in fetch("metrics")
    for file in STATIC.iterdir():
        assert fetch(f"static/{file.name}") == file.read_bytes(), file.name


def check_demo(folder):
    command = [folder / "env" / "bin" / "zswarm", "demo", "--seconds", "1"]
    with subprocess.Popen(command, cwd=folder, env=ENV, stdout=subprocess.PIPE, text=True) as demo:
        limit = threading.Timer(DEMO_SECONDS, demo.kill)
        limit.start()
        try:
            check_dashboard(demo.stdout.readline().removeprefix("Dashboard:").strip())
            output = demo.stdout.read()
            assert demo.wait() == 0 and "All 4 peers hold the same" in output, output
        finally:
            limit.cancel()
            demo.kill()


def main(folder):
    def python(*arguments, executable=folder / "env" / "bin" / "python"):
        subprocess.run([executable, *arguments], cwd=folder, env=ENV, check=True)

    python("-m", "build", "--quiet", "--outdir", "dist", ROOT, executable=sys.executable)
    (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    venv.create(folder / "env", with_pip=True)
    sources = {"wheel": f"{wheel}[dev]", "sdist": sdist, "git URL": f"git+{ROOT.as_uri()}"}
    for kind, source in sources.items():
        python("-m", "pip", "install", "--quiet", "--no-compile", source)
        check_demo(folder)
        python("-m", "pip", "uninstall", "--quiet", "--yes", "zswarm")
        python("-c", "from importlib.util import find_spec; assert not find_spec('zswarm')")
        print(f"{kind}: installed, ran the demo, and served the dashboard", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="zswarm-dist-") as name:
        main(Path(name))
