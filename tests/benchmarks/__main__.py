"""python -m tests.benchmarks SUITE DATA

A suite is a module of this folder that has a function `run`. `all` runs each in a process of its
own. Workloads are written into DATA on first use. Run it while the machine does nothing else.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import loopback

MODULES = sorted(Path(__file__).parent.glob("[a-z]*.py"))
SUITES = [path.stem for path in MODULES if "\ndef run(" in path.read_text("utf-8")]

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("suite", choices=[*SUITES, "all"])
parser.add_argument("data", type=Path)
parser.add_argument("--mb", type=float, default=1000, help="the size of a workload")
parser.add_argument("--repeat", type=int, default=5, help="the number of paired runs")
parser.add_argument("--workloads", nargs="+", help="only these workloads")
parser.add_argument("--only", nargs="+", help="only these contenders beside hfx")
parser.add_argument("--chart", type=Path, help="peers: where to draw the times, as SVG")
parser.add_argument("--baseline", type=Path, help="a checkout of an earlier hfx, to run beside it")
arguments = parser.parse_args()
if arguments.suite == "all":
    others = [each for each in sys.argv[1:] if each != "all"]
    for suite in SUITES:
        print(f"# {suite}\n", flush=True)
        subprocess.run([sys.executable, "-m", "tests.benchmarks", suite, *others], check=True)
    sys.exit()
if arguments.baseline:
    os.environ["HFX_BASELINE"] = str(arguments.baseline.resolve())
with tempfile.TemporaryDirectory() as home:
    loopback.confine(home)
    importlib.import_module(f"tests.benchmarks.{arguments.suite}").run(arguments)
