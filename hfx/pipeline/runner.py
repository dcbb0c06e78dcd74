"""Run tasks on this machine's threads, or on an executor that the caller brings."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from hfx.common import compat
from hfx.common.errors import HfxError, OutageError
from hfx.common.options import Options
from hfx.common.progress import progress
from hfx.common.threads import CorePool, Item, Result
from hfx.data.batches import Buffers
from hfx.pipeline.tasks import Mode, Task, UploadedFile
from hfx.sources.base import ReadContext
from hfx.sources.rows import RowReader
from hfx.stores.base import File

_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.2  # Windows delivers no Ctrl-C to a thread that waits without a limit.
_PROBED_FILES = 16


def _ignore(*_: Any) -> None:
    pass


@dataclass(frozen=True)
class Worker:
    """What a task can use where it runs. On another machine, its reports go nowhere."""

    pool: CorePool = field(default_factory=CorePool)
    buffers: Buffers = field(default_factory=Buffers)
    advance: Callable[[int], None] = _ignore
    # Takes a task, the number of a shard that it has finished, and that shard.
    report: Callable[[Task, int, UploadedFile], None] = _ignore
    # The configs whose features another task has found too narrow.
    outgrown: Collection[str] = ()


class Runner:
    """Keeps a bounded number of tasks in flight, and stops them all when one fails."""

    def __init__(self, options: Options) -> None:
        self.pool = CorePool(options.cores)
        self._executor = options.executor and compat.as_executor(options.executor)
        self._in_flight = 2 * (options.num_proc or compat.slots(self._executor) or options.cores)
        # Twice the cores, so that some tasks encode while others wait for their uploads. All
        # passes share them, because the allocators set up fresh memory for each new thread.
        self._threads = ThreadPoolExecutor(self._in_flight, thread_name_prefix="hfx-task")
        # Whether every task has ended, so that none can still add a file.
        self.is_quiet = True

    @property
    def is_remote(self) -> bool:
        return self._executor is not None

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self.pool.close()

    def run(
        self,
        function: Callable[[Item, Worker], Result],
        items: Iterable[Item],
        *,
        done: Callable[[Item, Result], None] = _ignore,
        here: bool = False,
        **reports: Any,
    ) -> list[Result]:
        """The results in order. Items are drawn only as there is room for them.

        `done` is called as each task ends. With `here`, tasks run in the calling thread.
        `reports` are fields of the `Worker`.
        """
        worker = Worker(self.pool, **reports)

        def on_a_thread(item: Item) -> Result:
            result = function(item, worker)
            done(item, result)
            return result

        if here:
            with self._stopping({}):
                return [on_a_thread(item) for item in items]
        if executor := self._executor:
            return self._gather(lambda item: executor.submit(_alone, function, item), items, done)
        return self._gather(lambda item: self._threads.submit(on_a_thread, item), items, _ignore)

    def require_visible(self, files: Collection[File], role: str) -> None:
        """Fail now, not after hours, if the workers do not see what this process sees."""
        if not (self._executor and files):
            return
        probed = list(islice(files, 0, None, -(-len(files) // _PROBED_FILES)))
        for problem in compat.on_each_worker(self._executor, _first_problem, probed):
            if problem:
                raise HfxError(
                    f"The workers cannot see the {role}: {problem} Use storage that all machines "
                    "share, such as S3 or a network file system, and install hfx on them."
                )

    def _gather(
        self,
        submit: Callable[[Item], Future[Result]],
        items: Iterable[Item],
        done: Callable[[Item, Result], None],
    ) -> list[Result]:
        waiting = enumerate(items)
        running: dict[Future[Result], tuple[int, Item]] = {}
        results: dict[int, Result] = {}
        with self._stopping(running):
            while True:
                for index, item in islice(waiting, self._in_flight - len(running)):
                    running[submit(item)] = index, item
                if not running:
                    return [results[index] for index in range(len(results))]
                for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                    index, item = running.pop(future)
                    results[index] = self._result(future)
                    done(item, results[index])

    def _result(self, future: Future[Result]) -> Result:
        try:
            return future.result()
        except Exception as error:
            if isinstance(error, HfxError) or not self._executor:
                raise
            raise OutageError(f"The executor failed a task: {error!r}") from error

    @contextmanager
    def _stopping(self, running: Collection[Future[Any]]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.is_quiet = False
            self.pool.stop.set()
            hurried = not isinstance(error, Exception)
            unfinished = wait(running, _GRACE_SECONDS if hurried else None).not_done
            for future in unfinished:
                future.cancel()
            self.is_quiet = not unfinished
            raise


def run_pass(
    step: Callable[[Task, Worker], Result],
    tasks: Sequence[Task],
    title: str,
    runner: Runner,
    prepared: Callable[[Task], Task] = lambda task: task,
    done: Callable[[Task, Result], None] = _ignore,
    **reports: Any,
) -> list[Result]:
    """Run tasks under one progress bar.

    Streams and functions run on this thread, to which they may be bound, and in order.
    """

    def is_here(task: Task) -> bool:
        return task.is_stream or (task.is_computed and not runner.is_remote)

    if not tasks:
        return []
    has_stream = any(task.is_stream for task in tasks)
    with progress(title, None if has_stream else sum(task.size for task in tasks)) as advance:

        def ended(task: Task, result: Result) -> None:
            done(task, result)
            if runner.is_remote and task.mode is not Mode.SKIP and not task.is_stream:
                advance(task.size)

        results, reports = {}, {**reports, "advance": advance}
        for here in (False, True):
            some = (prepared(task) for task in tasks if is_here(task) == here)
            results[here] = iter(runner.run(step, some, done=ended, here=here, **reports))
    return [next(results[is_here(task)]) for task in tasks]


def task_reader(
    task: Task, worker: Worker, reject: Callable[[bytes], None] = _ignore, is_second: bool = False
) -> RowReader:
    weight = sum(part.weight for part in task.parts)
    scale, skip = task.size / weight if weight else 1, task.export.skip_bad_lines
    context = ReadContext(task.schema, task.types, worker.pool, skip_bad_lines=skip)
    return RowReader(
        task.parts,
        replace(context, is_second=is_second, may_copy=task.may_copy and not is_second),
        lambda read: worker.advance(int(read * scale)),
        reject,
    )


def _alone(function: Callable[[Item, Worker], Result], item: Item) -> Result:
    return function(item, Worker())


def _first_problem(files: list[File]) -> str | None:
    for file in files:
        try:
            info = file.folder.info(file.name)
        except HfxError as error:
            return str(error)
        if info is None or info.size != file.info.size:
            return f"{file} is {'missing' if info is None else 'a different file'} there."
    return None
