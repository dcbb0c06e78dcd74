"""How time and memory grow with the data, and with the number of files and configs.

The large inputs repeat the 1 GB workloads, through hard links where they can.
"""

import json
import os
import shutil
from statistics import median

import datasets

import hfx
from tests.benchmarks import workloads
from tests.benchmarks.measure import measure, megabytes, print_table, ratios, seconds, spread


def run(arguments):
    data, scratch = arguments.data, arguments.data / "scratch"
    for name in ("text", "c4"):
        workloads.ensure(data, name, arguments.mb)
    _repeat_saved(data / "text", data / "text-10x", 10)
    _repeat_corpus(data / "c4", data / "c4-10x", 10)
    _join_corpus(data / "c4", data / "c4-one-file-5x", 5)
    rows = []
    for tool, sizes in (
        ("hfx migrate", ["text", "text-10x"]),
        ("hfx", ["c4", "c4-10x", "c4-one-file-5x"]),
    ):
        turns = [
            [measure(tool, name, data, scratch) for name in sizes] for _ in range(arguments.repeat)
        ]
        times = [[run.seconds for run in runs] for runs in zip(*turns, strict=True)]
        peaks = [[run.peak_bytes for run in runs] for runs in zip(*turns, strict=True)]
        for name, time, peak in zip(sizes, times, peaks, strict=True):
            command = "migrate" if "migrate" in tool else "convert"
            longer, larger = spread(ratios(time, times[0]), 1), spread(ratios(peak, peaks[0]))
            rows.append([command, name, spread(time, 1), longer, megabytes(median(peak)), larger])
    print_table(["Command", "Input", "Seconds", "Time / 1 GB's", "Peak MB", "Peak / 1 GB's"], rows)
    header = [
        "Files",
        "Configs",
        "Dry run, s",
        "Convert, s",
        "Card, kB",
        "Stock opens one config, s",
    ]
    print_table(header, [_many_files(scratch, configs) for configs in (10, 100)])
    shutil.rmtree(scratch)


def _many_files(scratch, configs):
    shutil.rmtree(scratch, ignore_errors=True)
    for config in range(configs):
        (folder := scratch / "in" / f"language{config}").mkdir(parents=True)
        for part in range(100):
            lines = (json.dumps({"id": row, "text": f"{config} {part} {row}"}) for row in range(20))
            (folder / f"train-{part}.jsonl").write_text("\n".join(lines))
    out, pattern = scratch / "out", "{config}/{split}-*.jsonl"
    calls = [
        lambda: hfx.convert(scratch / "in", out, pattern=pattern, dry_run=True),
        lambda: hfx.convert(scratch / "in", out, pattern=pattern),
        lambda: datasets.load_dataset(str(out), "language7"),
    ]
    planning, converting, loading = (f"{seconds(call):.1f}" for call in calls)
    card = f"{(out / 'README.md').stat().st_size / 1000:.0f}"
    return [f"{100 * configs:,}", configs, planning, converting, card, loading]


def _repeat_saved(source, dest, times):
    if not dest.exists():
        state = json.loads((source / "state.json").read_bytes())
        names = _repeat_corpus(source, dest, times, "*.arrow")
        state["_data_files"] = [{"filename": name} for name in names]
        (dest / "state.json").write_text(json.dumps(state))
        shutil.copy(source / "dataset_info.json", dest)


def _repeat_corpus(source, dest, times, pattern="*"):
    files = sorted(source.glob(pattern)) * times
    names = [
        f"part-{number:05d}.{file.name.rpartition('-')[2].partition('.')[2]}"
        for number, file in enumerate(files)
    ]
    if not dest.exists():
        dest.mkdir()
        for file, name in zip(files, names, strict=True):
            os.link(file, dest / name)
    return names


def _join_corpus(source, dest, times):
    """Gzip files joined end to end are one gzip file."""
    if not dest.exists():
        dest.mkdir()
        with (dest / "all.json.gz").open("wb") as joined:
            for file in sorted(source.iterdir()) * times:
                joined.write(file.read_bytes())
