"""python -m tests.benchmarks SUITE DATA

Workloads are written into DATA on first use. Run it while the machine does nothing else.
"""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

from tests.support import loopback

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument(
    "suite", choices=["peers", "reading", "episodes", "tables", "appending", "scaling", "growth"]
)
parser.add_argument("data", type=Path)
parser.add_argument("--mb", type=float, default=1000, help="the size of a workload")
parser.add_argument("--repeat", type=int, default=5, help="the number of paired runs")
parser.add_argument("--workloads", nargs="+", help="peers, tables: only these workloads")
parser.add_argument("--only", nargs="+", help="peers, tables: only these beside hfx")
parser.add_argument("--chart", type=Path, help="peers: where to draw the times, as SVG")
parser.add_argument("--baseline", type=Path, help="a checkout of an earlier hfx, to run beside it")
arguments = parser.parse_args()
if arguments.baseline:
    os.environ["HFX_BASELINE"] = str(arguments.baseline.resolve())
with tempfile.TemporaryDirectory() as home:
    loopback.confine(home)
    importlib.import_module(f"tests.benchmarks.{arguments.suite}").run(arguments)
