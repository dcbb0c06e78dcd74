"""hfx beside its peers, taking turns within one run."""

from statistics import median

from tests.benchmarks import workloads
from tests.benchmarks.contenders import CONTENDERS
from tests.benchmarks.measure import measure, megabytes, print_table, ratios, spread

WORKLOADS = ("text", "shuffled", "tokens", "images", "c4", "oscar")


def run(arguments):
    results, rows = {}, []
    for workload in arguments.workloads or WORKLOADS:
        workloads.ensure(
            arguments.data, "text" if workload == "shuffled" else workload, arguments.mb
        )
        results[workload], loads = _contest(workload, arguments)
        ours = [run.seconds for run in results[workload]["hfx"]]
        for name, runs in results[workload].items():
            if None in runs:
                rows.append([workload, name, "fails", "", "", "", ""])
                continue
            times, load = [run.seconds for run in runs], loads.get(name, "")
            rows.append(
                [
                    workload,
                    name,
                    spread(times),
                    "" if name == "hfx" else spread(ratios(times, ours)),
                    megabytes(runs[0].written_bytes) if runs[0].written_bytes else "",
                    megabytes(median(run.peak_bytes for run in runs)),
                    load and f"{load.seconds:.2f}" if load is not None else "fails",
                ]
            )
    header = ["Workload", "Tool", "Seconds", "Time / hfx's", "MB written", "Peak MB", "Load, s"]
    print_table(header, rows)
    if arguments.chart:
        _draw(results, arguments.chart)


def _contest(workload, arguments):
    names = [
        name
        for name, (_, able) in CONTENDERS.items()
        if workload in able and (name == "hfx" or name in (arguments.only or CONTENDERS))
    ]
    runs, loads = {name: [] for name in names}, {}
    for turn in range(arguments.repeat):
        for name in names[:: -1 if turn % 2 else 1]:  # Nobody always runs first.
            if None in runs[name]:
                continue
            place = workload, arguments.data, arguments.data / "scratch"
            runs[name].append(latest := measure(name, *place))
            if turn == 0 and latest and latest.written_bytes and not arguments.only:
                loads[name] = measure("stock load", *place, keep_output=True)
    return runs, loads


def _draw(results, path):
    import matplotlib

    matplotlib.use("svg")
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    rows = -(-len(results) // 3)
    figure, grid = plt.subplots(rows, 3, figsize=(10, 2.2 * rows), layout="constrained")
    for axes, (workload, contest) in zip(grid.flat, results.items(), strict=False):
        shown = {
            name: median(run.seconds for run in runs)
            for name, runs in contest.items()
            if None not in runs and not name.startswith("baseline")
        }
        colours = ["#2f6fde" if name.startswith("hfx") else "#a8adb5" for name in shown]
        axes.bar_label(axes.barh(list(shown), shown.values(), color=colours), fmt="%.1f", padding=2)
        axes.set(title=workload, xticks=[], xlim=(0, 1.18 * max(shown.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Seconds to write 1 GB, median of the runs (shorter is better)")
    figure.savefig(path, metadata={"Date": None})
