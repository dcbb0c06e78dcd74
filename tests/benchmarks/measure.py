"""Run one contender in a fresh process, and watch its memory. Linux only."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import psutil

_TOUCHED_BYTES, _TOUCHED_PER_BYTE = 4 << 30, 16


@dataclass
class Measured:
    seconds: float
    # Anonymous memory, which leaves out mapped files and the page cache.
    peak_bytes: int
    written_bytes: int


def measure(name, workload, data, scratch, *, keep_output=False):
    """None if a peer fails on this workload."""
    out = scratch / "out"
    if not keep_output:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
    os.sync()  # No run pays for the pages that the one before it left unwritten.
    warm(source := out if keep_output else data / {"shuffled": "text"}.get(workload, workload))
    touch_free_memory(source)
    command = [sys.executable, "-m", "tests.benchmarks.contenders", name, workload, data, out]
    with tempfile.TemporaryFile() as errors:
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors)
        peak, family, polls = 0, [process], 0
        while process.poll() is None:
            with suppress(psutil.Error, OSError, TypeError):
                family = family if polls % 10 else [process, *process.children(recursive=True)]
                peak = max(peak, sum(map(anonymous_bytes, family)))
            polls += 1
            time.sleep(0.025)
        if process.returncode:
            errors.seek(0)
            reason = errors.read().decode(errors="replace").strip().splitlines()[-1][:200]
            print(f"{name} fails on {workload}: {reason}", file=sys.stderr)
            if name.startswith(("hfx", "baseline")):
                sys.exit(1)
            return None
    return Measured(json.loads(process.stdout.read()), peak, size_of(out))


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def spread(values, digits=2):
    """The median, and the range in brackets."""
    low, middle, high = (f"{pick(values):,.{digits}f}" for pick in (min, median, max))
    return f"{middle} ({low}\N{EN DASH}{high})"


def ratios(values, bases):
    """Each value over the one that was measured in the same turn."""
    return [value / base for value, base in zip(values, bases, strict=True)]


def seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def megabytes(count):
    return f"{count / 1e6:,.0f}"


def warm(folder):
    """Every contender finds its input in the page cache."""
    buffer = bytearray(1 << 20)
    files = {path.stat().st_ino: path for path in folder.rglob("*") if path.is_file()}
    for path in files.values():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def touch_free_memory(source):
    """A VM hands idle memory back to its host, and is slow to get it again.

    Without this, a contender's time depends on how much the one before it has just freed.
    """
    np.ones(
        min(
            _TOUCHED_BYTES,
            _TOUCHED_PER_BYTE * size_of(source),
            psutil.virtual_memory().available // 2,
        ),
        np.uint8,
    )


def anonymous_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024
