"""How time and memory grow with one trait of the input: its keys, its cells or its media.

Each case runs at two sizes, the second ten times the first, and each run in a fresh process. Memory
is the peak of anonymous memory less what the process held before, so neither imports nor mapped
input files count. --mb 1000 gives the full sizes. --workloads takes words from the cases' names.
"""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
import traceback
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import datasets
import numpy as np
import psutil
import pyarrow as pa

from tests.benchmarks.contenders import import_all_of_hfx
from tests.benchmarks.measure import anonymous_bytes, print_table, ratios, seconds, spread


def many_keys(folder, keys):
    with (folder / "in.jsonl").open("w") as file:
        for row in range(100):
            print(json.dumps({f"key{key}": row + key for key in range(keys)}), file=file)


def rare_keys(folder, keys):
    """Its table grows with the square of the keys."""
    lines = (json.dumps({"id": key, f"key{key}": key}) for key in range(keys))
    (folder / "in.jsonl").write_text("\n".join(lines))


def many_columns(folder, columns):
    numbers = np.random.default_rng(0).random((columns, 1000))
    _saved(folder, pa.table({f"column{n}": each for n, each in enumerate(numbers)}))


def blank_lines(folder, count):
    (folder / "in.txt").write_bytes(b"\n" * count)


def text_cells(folder, size):
    with (folder / "in.jsonl").open("w") as file:
        for seed in range(2):
            print(json.dumps({"text": _noise(size // 2, seed).tobytes().hex()}), file=file)


def binary_cells(folder, size):
    _saved_cells(folder, [pa.array([_noise(size, seed).tobytes()]) for seed in range(2)])


def list_cells(folder, size):
    cells = [pa.ListArray.from_arrays([0, size], _noise(size, seed)) for seed in range(2)]
    _saved_cells(folder, cells)


def media_files(folder, count):
    """Hard links to one file of 25 MB."""
    (folder / "0.png").write_bytes(_noise(25_000_000, 0))
    with (folder / "in.jsonl").open("w") as file:
        for number in range(1, count + 1):
            os.link(folder / "0.png", folder / f"{number}.png")
            print(json.dumps({"image": f"{number}.png"}), file=file)


_SHARES = 0.1, 1
_IMAGES = {"features": datasets.Features(image=datasets.Image())}
_COLUMNS, _ONE_ROW = "3,000 columns of 1,000 floats, saved", "3,000 columns, one row read"
# What writes the input, its larger size, and the options of the call.
CASES = {
    "9,000 top-level keys in each of 100 rows": (many_keys, 9000, {}),
    "9,000 rows with a top-level key of their own": (rare_keys, 9000, {}),
    _COLUMNS: (many_columns, 3000, {}),
    _ONE_ROW: (many_columns, 3000, {}),
    "20 million blank lines of text": (blank_lines, 20_000_000, {}),
    "Two JSON lines of 100 MB": (text_cells, 100_000_000, {}),
    "Two binary cells of 100 MB, verified": (binary_cells, 100_000_000, {"verify": True}),
    "Two uint8 lists of 100 MB, verified": (list_cells, 100_000_000, {"verify": True}),
    "60 images of 25 MB, by relative path": (media_files, 60, _IMAGES),
}


def run(arguments):
    folder, rows = arguments.data / "growth", []
    releases = {"": ""} | ({" (baseline)": str(arguments.baseline)} if arguments.baseline else {})
    with ExitStack() as stack:
        servers = {name: stack.enter_context(_server(path)) for name, path in releases.items()}
        for name, (write_input, full_size, _) in CASES.items():
            if arguments.workloads and not any(word in name for word in arguments.workloads):
                continue
            shutil.rmtree(folder, ignore_errors=True)
            for share in _SHARES:
                (own := folder / str(share)).mkdir(parents=True)
                write_input(own, max(1, round(full_size * share * arguments.mb / 1000)))
            runs = defaultdict(list)
            for _, share, release in product(range(arguments.repeat), _SHARES, releases):
                runs[release, share].append(_measured(servers[release], name, folder / str(share)))
            shutil.rmtree(folder)
            rows += [[name + each, *_figures(runs[each, 0.1], runs[each, 1])] for each in releases]
    header = ["Seconds at a tenth", "Seconds", "Times as long", "Peak MB at a tenth", "Peak MB"]
    print_table(["Input", *header], rows)


def _figures(small, large):
    (short, low), (long, high) = zip(*small, strict=True), zip(*large, strict=True)
    times = [spread(short, 3), spread(long, 3), spread(ratios(long, short), 1)]
    return [*times, *(spread([peak / 1e6 for peak in peaks], 0) for peaks in (low, high))]


def _server(checkout):
    """A process that imports once, and forks for each run."""
    command = [sys.executable, "-m", __name__, checkout]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _measured(server, name, folder):
    out = folder / f"out-{server.pid}"
    if name != _ONE_ROW:
        shutil.rmtree(out, ignore_errors=True)
    elif not out.exists():
        _measured(server, _COLUMNS, folder)
    print(json.dumps([name, str(out)]), file=server.stdin, flush=True)
    if not (reply := server.stdout.readline()):
        sys.exit(f"hfx fails on {name}")
    return json.loads(reply)


def _noise(size, seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


def _saved_cells(folder, cells):
    _saved(folder, pa.table({"cell": pa.chunked_array(cells)}))


def _saved(folder, table):
    with pa.ipc.new_stream(str(folder / "in.arrow"), table.schema) as writer:
        writer.write_table(table)


def _call(hfx, name, out):
    options = CASES[name][2]
    if name == _ONE_ROW:
        opened = hfx.load_from_disk(out)
        opened[0]  # This reads the footer and the page index, which is done once.
        return lambda: opened[500]
    (source,) = out.parent.glob("in.*")
    if source.suffix != ".arrow":
        return lambda: hfx.convert(source, out, **options)
    rows = datasets.Dataset.from_file(str(source))
    return lambda: hfx.save(rows, out, **options)


def _watched(call):
    """Its seconds, and its peak of memory."""
    process = psutil.Process()
    held = [anonymous_bytes(process)]

    def watch():
        while True:
            held.append(anonymous_bytes(process))
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    return seconds(call), max(held) - held[0]


def _serve(checkout):
    hfx = import_all_of_hfx(checkout or None)
    datasets.disable_progress_bars()
    for name, out in map(json.loads, sys.stdin):
        if not os.fork():
            try:
                print(json.dumps(_watched(_call(hfx, name, Path(out)))), flush=True)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        if os.wait()[1]:
            sys.exit(1)


if __name__ == "__main__":
    _serve(sys.argv[1])
