"""Run the write or the verify step over many tasks, under one progress bar."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hfx.common.progress import progress
from hfx.common.threads import Result
from hfx.data.infer import is_outgrown
from hfx.pipeline import verify, write
from hfx.pipeline.attempts import SplitState
from hfx.pipeline.journal import Journal
from hfx.pipeline.runner import Runner, Worker
from hfx.pipeline.tasks import Mode, Task, TaskResult, Written


def write_all(
    tasks: Sequence[Task], title: str, runner: Runner, journal: Journal
) -> list[TaskResult]:
    """Once a task has outgrown its features, the others of its config stop writing too."""
    outgrown: set[str] = set()

    def prepared(task: Task) -> Task:
        if task.mode is not Mode.SCAN and task.split[0] in outgrown and not task.is_stream:
            return replace(task, mode=Mode.SKIP if task.mode is Mode.WRITE else Mode.SCAN)
        return task if task.mode is Mode.SCAN else journal.resumed(task)

    def done(task: Task, result: TaskResult) -> None:
        if isinstance(result, Written):
            journal.note_written(task, result)
        if is_outgrown(task.types, result.types) and not task.is_stream:
            outgrown.add(task.split[0])

    def reports(task: Task) -> dict[str, Any]:
        note = partial(journal.note_shard, task)
        return {"report": note, "is_outgrown": lambda: task.split[0] in outgrown}

    return _each(write.write, tasks, title, runner, prepared, done, reports)


def verify_all(states: Sequence[SplitState], runner: Runner) -> None:
    pairs = [pair for state in states for pair in zip(state.tasks, state.written, strict=True)]
    tasks = [replace(task, earlier_shards=result.shards) for task, result in pairs if result.shards]
    compare_all(tasks, "Verifying", runner)


def compare_all(tasks: Sequence[Task], title: str, runner: Runner) -> None:
    _each(verify.compare, tasks, title, runner)


def _each(
    step: Callable[[Task, Worker], Result],
    tasks: Sequence[Task],
    title: str,
    runner: Runner,
    prepared: Callable[[Task], Task] = lambda task: task,
    done: Callable[[Task, Result], None] = lambda task, result: None,
    reports: Callable[[Task], dict[str, Any]] = lambda task: {},
) -> list[Result]:
    """Streams run on this thread, which their generators may be bound to."""
    if not tasks:
        return []
    has_stream = any(task.is_stream for task in tasks)
    with progress(title, None if has_stream else sum(task.size for task in tasks)) as advance:

        def ended(task: Task, result: Result) -> None:
            done(task, result)
            if runner.is_remote and task.mode is not Mode.SKIP and not task.is_stream:
                advance(task.size)

        run = partial(runner.run, reports=lambda task: {"advance": advance, **reports(task)})
        results = {}
        for here in (False, True):
            some = (prepared(task) for task in tasks if task.is_stream == here)
            results[here] = iter(run(step, some, done=ended, here=here))
    return [next(results[task.is_stream]) for task in tasks]
