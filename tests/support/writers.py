"""python -m tests.support.writers appends|ranks URL MACHINES

Processes that write to one destination at once. They are forked, to import only once.
"""

import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path

import hfx
from hfx.stores import base
from tests.support.checks import numbered, stream

WRITERS, APPENDS, ROWS = 8, 10, 3
RANKS = 4


def move_to(machine):
    """Writers of different machines share no lock."""
    socket.gethostname = lambda: f"machine-{machine}"
    base.HF_HOME = Path(os.environ["HF_HOME"], f"machine-{machine}")


def append(url, machine, writer, numbers, killed_in=None):
    def dying():
        yield from numbered(-2000, 0, 200)
        os.kill(os.getpid(), signal.SIGKILL)

    move_to(machine)
    for number in numbers:
        start = (writer * APPENDS + number) * ROWS
        rows = stream(dying) if number == killed_in else numbered(start, start + ROWS)
        hfx.save(rows, url, append=True, max_shard_size="50kB")


def rank(url, machine, barrier):
    move_to(machine)
    barrier.wait()
    assert hfx.save(numbered(0, 900, 100), url, num_shards=3, verify=True).rows == 900


def started(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def ended(process):
    process.join()
    return process.exitcode


if __name__ == "__main__":
    job, url, machines = sys.argv[1], sys.argv[2], int(sys.argv[3])
    assert hfx.save  # Imports all that the writers need.
    if job == "ranks":
        barrier = multiprocessing.get_context("fork").Barrier(RANKS)
        processes = [started(rank, url, n % machines, barrier) for n in range(RANKS)]
    else:
        victim = started(append, url, 0, 0, range(APPENDS), 4)
        processes = [
            started(append, url, n % machines, n, range(APPENDS)) for n in range(1, WRITERS)
        ]
        assert ended(victim) == -signal.SIGKILL
        processes.append(started(append, url, 0, 0, range(4, APPENDS)))
    sys.exit(any(list(map(ended, processes))))
