"""CSV to Parquet: hfx beside Polars and DuckDB, taking turns within one run.

Each converts one CSV file to zstd level 1 on all cores, in a fresh process, with the file in the
page cache. `text` is the `text` workload as CSV. `numbers` is a narrow table of ids, prices, flags
and short words, a quarter of the size, where the time goes into finding the types. Only hfx reads
all rows for the types and syncs its files to the disk. Memory is the peak of anonymous memory.

For hfx alone at 10 GB: --mb 10000 --workloads text --only hfx --repeat 1
"""

import math
import sys
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tests.benchmarks import workloads
from tests.benchmarks.measure import measure, megabytes, print_table, ratios, spread

TOOLS = ("hfx", "Polars", "DuckDB")
_DISTINCT_MB = 1000


def run(arguments):
    rows = []
    for workload in arguments.workloads or ("text", "numbers"):
        folder = f"{workload}-csv-{arguments.mb:g}"
        if not (file := arguments.data / folder / "train.csv").exists():
            _write(file, workload, arguments.mb)
        runs = {name: [] for name in TOOLS if name == "hfx" or name in (arguments.only or TOOLS)}
        for turn in range(arguments.repeat):
            for name in list(runs)[:: -1 if turn % 2 else 1]:  # Nobody always runs first.
                place = folder, arguments.data, arguments.data / "scratch"
                runs[name].append(measure(f"{name} from CSV", *place) or sys.exit(1))
        ours = [each.seconds for each in runs["hfx"]]
        for name, own in runs.items():
            times = [each.seconds for each in own]
            rows.append(
                [
                    f"{workload}, {megabytes(file.stat().st_size)} MB",
                    name,
                    spread(times),
                    "" if name == "hfx" else spread(ratios(times, ours)),
                    megabytes(own[0].written_bytes),
                    megabytes(median(each.peak_bytes for each in own)),
                ]
            )
    print_table(["CSV", "Tool", "Seconds", "Time / hfx's", "MB written", "Peak MB"], rows)


def _write(file, workload, size):
    """Beyond 1 GB the rows repeat, at a distance that no codec sees."""
    size = size if workload == "text" else size / 4
    copies = math.ceil(size / _DISTINCT_MB)
    tables = (workloads.documents if workload == "text" else _numbers)(size / copies)
    table = pa.concat_tables(tables)
    file.parent.mkdir(parents=True, exist_ok=True)
    with pa.csv.CSVWriter(draft := file.with_suffix(".tmp"), table.schema) as writer:
        for _ in range(copies):
            writer.write_table(table)
    draft.rename(file)


def _numbers(size):
    rng, count = np.random.default_rng(3), 10_000
    for start in range(0, int(size * 1e6 / 56), count):  # A row takes about 56 bytes.
        yield pa.table(
            {
                "id": np.arange(start, start + count),
                "user": workloads.zipf(rng, count),
                "price": rng.lognormal(3, 1, count).round(2),
                "score": rng.random(count),
                "is_paid": rng.random(count) < 0.9,
                "country": rng.choice(["de", "fr", "india", "brazil"], count),
            }
        )
