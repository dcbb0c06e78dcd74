"""The keyword arguments that the public functions share, checked once."""

import os
import re
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from hfx.common.errors import HfxError

PathLike = str | os.PathLike[str]

DEFAULT_MAX_SHARD_SIZE = 500_000_000
CODEC_LEVELS = {
    "zstd": range(-7, 23),
    "gzip": range(1, 10),
    "brotli": range(12),
    "snappy": range(0),
    "lz4": range(0),
    "none": range(0),
}
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


class DaskClient(Protocol):
    """What hfx uses of a `distributed.Client`."""

    def get_executor(self, *, pure: bool) -> Executor: ...


@dataclass(frozen=True)
class Codec:
    """A compression and its level."""

    name: str = "zstd"
    level: int | None = 1

    @classmethod
    def of(cls, compression: str | None, level: int | None) -> "Codec":
        name = str(compression).lower()
        if name not in CODEC_LEVELS:
            raise HfxError(f"compression={compression!r} is not one of {', '.join(CODEC_LEVELS)}.")
        levels = CODEC_LEVELS[name]
        if level is None:
            return cls(name, 1 if name == "zstd" else None)
        if level not in levels:
            allowed = f"levels {levels[0]} to {levels[-1]}" if levels else "no level"
            raise HfxError(f"compression_level={level!r} does not fit: {name} takes {allowed}.")
        return cls(name, level)


@dataclass(frozen=True)
class Options:
    """How to write."""

    max_shard_size: int | str | None = None
    num_shards: int | Mapping[str, int] | None = None
    compression: str | None = "zstd"
    compression_level: int | None = None
    num_proc: int | None = None
    executor: Executor | DaskClient | None = None
    dry_run: bool = False
    verify: bool = False
    overwrite: bool = False
    one_to_one: bool = False
    on_error: str = "raise"

    def __post_init__(self) -> None:
        ways = {
            "max_shard_size": self.size_cap is not None,
            "num_shards": self.num_shards is not None,
            "one_to_one": self.one_to_one,
        }
        if len(chosen := [name for name, given in ways.items() if given]) > 1:
            raise HfxError(f"{' and '.join(chosen)} exclude each other. Pass one of them.")
        counts = self.num_shards
        for count in counts.values() if isinstance(counts, Mapping) else [counts]:
            _require_positive("num_shards", count)
        _require_positive("num_proc", self.num_proc)
        Codec.of(self.compression, self.compression_level)
        if self.on_error not in ("raise", "skip"):
            raise HfxError(f"on_error={self.on_error!r} is neither 'raise' nor 'skip'.")

    @property
    def size_cap(self) -> int | None:
        return None if self.max_shard_size is None else _parse_size(self.max_shard_size)

    @property
    def codec(self) -> Codec:
        return Codec.of(self.compression, self.compression_level)

    @property
    def cores(self) -> int:
        return self.num_proc or _usable_cores()

    def shards_for(self, split: str) -> int | None:
        counts = self.num_shards
        return counts.get(split) if isinstance(counts, Mapping) else counts


@dataclass(frozen=True)
class Access:
    """How to reach a remote store. The secrets stay out of `repr`, and so out of logs."""

    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    token: str | bool | None = field(default=None, repr=False)
    private: bool | None = None
    revision: str | None = None
    commit_message: str | None = None
    create_pr: bool = False

    def for_reading(self) -> "Access":
        """The credentials alone: the other options describe the destination."""
        return Access(self.storage_options, self.token)


def _usable_cores() -> int:
    """A container sees all cores of its host, and has the memory only for those of its quota."""
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # No such file, or a quota of "max".
            text = " ".join((_CGROUP / name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                return min(seen, -(-quota // period))
    return seen


def _require_positive(name: str, value: object) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
        raise HfxError(f"{name}={value!r} is not a whole number above zero.")


def _parse_size(given: int | str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(given), re.IGNORECASE)
    if match:
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        if count := int(float(number) * (1024 if binary else 1000) ** power):
            return count
    raise HfxError(f"max_shard_size={given!r} is not a size. Write it like '500MB' or '1GiB'.")
