"""Run the write or the verify stage over many tasks, under one progress bar."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from hfx.crew import Result
from hfx.features.shape import has_drifted
from hfx.journal import Journal
from hfx.pipeline.work import Work
from hfx.progress import progress
from hfx.runner import Context, Runner
from hfx.stages import verify, write
from hfx.tasks import Mode, Outcome, Task


class Passes:
    def __init__(self, runner: Runner, journal: Journal) -> None:
        self._runner, self._journal = runner, journal
        # The configs whose rows, in this pass, have not fit the features guessed for them.
        self._drifted: set[str] = set()

    def write(self, works: Sequence[Work], title: str, mode: Mode) -> None:
        """After a drift, a config's tasks give up; or they read on, to find every other drift."""
        self._drifted = set()

        def prepared(task: Task) -> Task:
            if task.mode is Mode.SCAN:
                return task
            if task.split[0] in self._drifted:
                return replace(task, mode=Mode.SKIP if mode is Mode.WRITE else Mode.SCAN)
            return replace(task, mode=mode, earlier=self._journal.earlier(task))

        def done(task: Task, outcome: Outcome) -> None:
            self._journal.note_outcome(task, outcome)
            if has_drifted(task.shape, outcome.shape):
                self._drifted.add(task.split[0])

        tasks = [task for work in works for task in work.tasks]
        outcomes = iter(self._each(write.write, tasks, title, prepared, done))
        for work in works:
            work.outcomes = list(islice(outcomes, len(work.tasks)))

    def verify(self, works: Sequence[Work]) -> None:
        self._journal.publish()
        pairs = [pair for work in works for pair in zip(work.tasks, work.outcomes, strict=True)]
        tasks = [replace(task, earlier=outcome) for task, outcome in pairs if outcome.shards]
        self._each(verify.compare, tasks, "Verifying")

    def _each(
        self,
        stage: Callable[[Task, Context], Result],
        tasks: Sequence[Task],
        title: str,
        prepared: Callable[[Task], Task] = lambda task: task,
        done: Callable[[Task, Result], None] = lambda task, result: None,
    ) -> list[Result]:
        """Streams run on this thread, which their generators may be bound to."""
        if not tasks:
            return []
        has_stream = any(task.is_stream for task in tasks)
        with progress(title, None if has_stream else sum(task.size for task in tasks)) as advance:

            def context(task: Task) -> dict[str, Any]:
                return {
                    "advance": advance,
                    "report": partial(self._journal.note_shard, task),
                    "is_stale": lambda: task.split[0] in self._drifted,
                }

            def ended(task: Task, result: Result) -> None:
                done(task, result)
                if self._runner.is_remote and task.mode is not Mode.SKIP and not task.is_stream:
                    advance(task.size)

            results = {}
            for here in (False, True):
                some = (prepared(task) for task in tasks if task.is_stream == here)
                found = self._runner.run(stage, some, context=context, done=ended, here=here)
                results[here] = iter(found)
        return [next(results[task.is_stream]) for task in tasks]
