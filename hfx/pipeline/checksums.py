"""Check stored files against the sizes and checksums in their manifest."""

from collections.abc import Sequence
from contextlib import closing

from hfx.common.options import Options
from hfx.common.progress import progress
from hfx.format.manifest import StoredFile
from hfx.format.snapshot import Snapshot
from hfx.pipeline.runner import Runner
from hfx.pipeline.verify import check_file


def damaged(snapshot: Snapshot, files: Sequence[StoredFile]) -> list[str]:
    """What is wrong with each file that differs."""
    pairs = [(snapshot.file(file.path), file) for file in files]
    runner = Runner(Options())
    with closing(runner), progress("Verifying", sum(file.bytes for file in files)) as advance:
        problems = runner.run(check_file, pairs, reports=lambda _: {"advance": advance})
    return list(filter(None, problems))
