"""How time and memory grow with one trait of the input: its keys, its cells or its media.

Each case runs at two sizes, the second ten times the first, in a fresh process. Memory is the
peak of anonymous memory less what the process held once its imports were done, so mapped input
files do not count. --mb 1000 gives the full sizes. Each case runs once; --repeat is not used.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from tests.benchmarks.contenders import import_all_of_hfx
from tests.benchmarks.measure import megabytes, print_table, seconds


def many_keys(folder, keys):
    with (folder / "in.jsonl").open("w") as file:
        for row in range(100):
            print(json.dumps({f"key{key}": row + key for key in range(keys)}), file=file)


def rare_keys(folder, keys):
    """Its table grows with the square of the keys."""
    lines = (json.dumps({"id": key, f"key{key}": key}) for key in range(keys))
    (folder / "in.jsonl").write_text("\n".join(lines))


def text_cells(folder, size):
    with (folder / "in.jsonl").open("w") as file:
        for seed in range(2):
            print(json.dumps({"text": _noise(size // 2, seed).tobytes().hex()}), file=file)


def binary_cells(folder, size):
    _saved(folder, [pa.array([_noise(size, seed).tobytes()]) for seed in range(2)])


def list_cells(folder, size):
    _saved(folder, [pa.ListArray.from_arrays([0, size], _noise(size, seed)) for seed in range(2)])


def media_files(folder, count):
    """Hard links to one file of 25 MB."""
    (folder / "0.png").write_bytes(_noise(25_000_000, 0))
    with (folder / "in.jsonl").open("w") as file:
        for number in range(1, count + 1):
            os.link(folder / "0.png", folder / f"{number}.png")
            print(json.dumps({"image": f"{number}.png"}), file=file)


_IMAGES = {"features": datasets.Features(image=datasets.Image())}
# What writes the input, its larger size, and the options of the call.
CASES = {
    "9,000 top-level keys in each of 100 rows": (many_keys, 9000, {}),
    "9,000 rows with a top-level key of their own": (rare_keys, 9000, {}),
    "Two JSON lines of 200 MB": (text_cells, 200_000_000, {}),
    "Two binary cells of 200 MB, verified": (binary_cells, 200_000_000, {"verify": True}),
    "Two uint8 lists of 200 MB, verified": (list_cells, 200_000_000, {"verify": True}),
    "60 images of 25 MB, by relative path": (media_files, 60, _IMAGES),
}


def run(arguments):
    folder, rows = arguments.data / "growth", []
    releases = {"": ""} | ({" (baseline)": str(arguments.baseline)} if arguments.baseline else {})
    for name, (write_input, full_size, _) in CASES.items():
        if arguments.only and not any(word in name for word in arguments.only):
            continue
        results = {release: [] for release in releases}
        for share in (0.1, 1):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            write_input(folder, max(1, round(full_size * share * arguments.mb / 1000)))
            for release, checkout in releases.items():
                results[release].append(_measured(name, folder, checkout))
            shutil.rmtree(folder)
        for release, ((short, low), (long, high)) in results.items():
            rows.append(
                [name + release, f"{short:.2f}", f"{long:.2f}", *map(megabytes, (low, high))]
            )
    print_table(["Input", "Seconds at a tenth", "Seconds", "Peak MB at a tenth", "Peak MB"], rows)


def _measured(name, folder, checkout):
    shutil.rmtree(folder / "out", ignore_errors=True)
    command = [sys.executable, "-m", __name__, name, folder, checkout]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _noise(size, seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


def _saved(folder, cells):
    table = pa.table({"cell": pa.chunked_array(cells)})
    with pa.ipc.new_stream(str(folder / "in.arrow"), table.schema) as writer:
        writer.write_table(table)


def _anonymous_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _convert(name, folder, checkout):
    import_all_of_hfx(checkout or None)
    import hfx

    datasets.disable_progress_bars()
    call, source = hfx.convert, folder / "in.jsonl"
    if not source.exists():
        call, source = hfx.save, datasets.Dataset.from_file(str(folder / "in.arrow"))
    held = [_anonymous_bytes()]

    def watch():
        while True:
            held.append(_anonymous_bytes())
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    return seconds(lambda: call(source, folder / "out", **CASES[name][2])), max(held) - held[0]


if __name__ == "__main__":
    print(json.dumps(_convert(sys.argv[1], Path(sys.argv[2]), sys.argv[3])))
