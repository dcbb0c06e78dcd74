"""What it costs to add one file to an export of 1,000 small ones, beside converting it alone.

Each small file is a shard of its own. The append is given the whole folder, as users give it.
"""

import json
import os
import shutil

import datasets

import hfx
from tests.benchmarks import workloads
from tests.benchmarks.measure import print_table, ratios, seconds, spread

SMALL_FILES = 1000


def run(arguments):
    datasets.disable_progress_bars()
    shutil.rmtree(scratch := arguments.data / "scratch", ignore_errors=True)
    (raw := scratch / "raw").mkdir(parents=True)
    tables = workloads.documents(arguments.mb / 10)
    rows = [row for table in tables for row in table.to_pylist()]
    for number in range(SMALL_FILES):
        (raw / f"part-{number}.jsonl").write_text(json.dumps(rows[number % len(rows)]))
    hfx.convert(raw, scratch / "before", one_to_one=True)
    (large := raw / f"part-{SMALL_FILES}.jsonl").write_bytes(workloads.lines(rows))

    def alone():
        return seconds(lambda: hfx.convert(large, out))

    def appended():
        shutil.copytree(scratch / "before", out)
        os.sync()
        time = seconds(lambda: hfx.convert(raw, out, append=True))
        assert hfx.verify(out).rows == SMALL_FILES + len(rows)
        return time

    times, out = {alone: [], appended: []}, scratch / "out"
    for turn in range(1 + arguments.repeat):  # The first only warms up.
        for call in [alone, appended][:: -1 if turn % 2 else 1]:
            shutil.rmtree(out, ignore_errors=True)
            times[call].append(call())
    first, second = times[alone][1:], times[appended][1:]
    row = [
        f"{large.stat().st_size / 1e6:.0f} MB",
        *map(spread, (first, second, ratios(second, first))),
    ]
    print_table(["File", "Alone, s", "Appended, s", "Appended / alone"], [row])
    shutil.rmtree(scratch)
