"""python -m tests.benchmarks {peers,scaling,episodes} DATA

Workloads are written into DATA on first use. Run it while the machine does nothing else.
"""

import argparse
import importlib
import tempfile
from pathlib import Path

from tests.support import loopback

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("suite", choices=["peers", "scaling", "episodes"])
parser.add_argument("data", type=Path)
parser.add_argument("--mb", type=float, default=1000, help="the size of a workload")
parser.add_argument("--repeat", type=int, default=3, help="the best of this many runs counts")
parser.add_argument("--workloads", nargs="+", help="peers: only these workloads")
parser.add_argument("--only", nargs="+", help="peers: only these beside hfx, and no loading")
parser.add_argument("--chart", type=Path, help="peers: where to draw the times, as SVG")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as home:
    loopback.confine(home)
    importlib.import_module(f"tests.benchmarks.{arguments.suite}").run(arguments)
