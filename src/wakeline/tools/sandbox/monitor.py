"""Measures a process tree against its resource limits, on Linux, for the reaper.

Cgroups need root or delegation, and RLIMIT_AS and RLIMIT_DATA count memory that Node.js and the JVM only reserve, so
usage is sampled from /proc. Like the reaper, this module imports little and nothing of Wakeline.
"""

# ruff: noqa: PTH123, PTH208

import os

# Threads do not count as processes, since a runtime starts some for each core. This still bounds them.
EXTRA_THREADS = 8192
_INODE_BYTES = 1024
_RESIDENT_FIELDS = (b"RssAnon", b"RssShmem", b"VmSwap")
_PROPORTIONAL_FIELDS = (b"Pss_Anon", b"Pss_Shmem", b"SwapPss")


class ResourceMonitor:
    """Monitors the descendants of this process. `overhead_processes` of them are bubblewrap's, and do not count."""

    def __init__(self, memory_limit: int, process_limit: int, tmp_limit: int, overhead_processes: int) -> None:
        self._memory_limit = memory_limit
        self._process_limit = process_limit
        self._tmp_limit = tmp_limit
        self._overhead_processes = overhead_processes
        self._is_descendant: dict[int, bool] = {}
        self._tmpfs_descriptors: list[int] = []

    def add_tmpfs(self, path: str) -> None:
        """Keeps the file system open, so that it can still be measured after the sandbox has exited."""
        self._tmpfs_descriptors.append(os.open(path, os.O_RDONLY | os.O_DIRECTORY))

    def close(self) -> None:
        while self._tmpfs_descriptors:
            os.close(self._tmpfs_descriptors.pop())

    def find_exceeded_limit(self) -> str | None:
        """Returns the config key and value of a limit that is exceeded now."""
        pids = self._list_descendants()
        if len(pids) - self._overhead_processes > self._process_limit:
            return f"process_limit={self._process_limit}"
        statuses = {pid: _read_fields(f"/proc/{pid}/status") for pid in pids}
        thread_count = sum(_sum_fields(status, (b"Threads",)) for status in statuses.values())
        if thread_count > self._process_limit + EXTRA_THREADS:
            return f"process_limit={self._process_limit} by over {EXTRA_THREADS} threads"
        resident_kib = sum(_sum_fields(status, _RESIDENT_FIELDS) for status in statuses.values())
        # The resident size counts a shared page once for each process. The proportional size is exact, but slow.
        if resident_kib * 1024 > self._memory_limit:
            proportional_kib = sum(_read_proportional_kib(pid) for pid in pids)
            if proportional_kib * 1024 > self._memory_limit:
                return f"memory_limit={format_size(self._memory_limit)}"
        return self.find_exceeded_tmp_limit()

    def find_exceeded_tmp_limit(self) -> str | None:
        used_bytes = sum(
            (usage.f_blocks - usage.f_bfree) * usage.f_frsize + (usage.f_files - usage.f_ffree) * _INODE_BYTES
            for usage in map(os.fstatvfs, self._tmpfs_descriptors)
        )
        return f"tmp_limit={format_size(self._tmp_limit)}" if used_bytes > self._tmp_limit else None

    def _list_descendants(self) -> list[int]:
        """Reads the parent of each process only the first time that it is listed."""
        pids, previous = list_pids(), self._is_descendant
        is_descendant = {pid: previous[pid] for pid in pids if pid in previous} | {0: False, os.getpid(): True}
        parents = {pid: read_parent_pid(pid) for pid in pids if pid not in is_descendant}
        for pid in list(parents):
            ancestors = []
            ancestor: int | None = pid
            while ancestor in parents:
                ancestors.append(ancestor)
                ancestor = parents.pop(ancestor)
            # Otherwise an ancestor has just exited, and the next sample finds the new parent.
            if ancestor in is_descendant:
                is_descendant.update(dict.fromkeys(ancestors, is_descendant[ancestor]))
        self._is_descendant = is_descendant
        return [pid for pid in is_descendant if is_descendant[pid] and pid != os.getpid()]


def format_size(size: int) -> str:
    for unit, unit_bytes in (("GiB", 2**30), ("MiB", 2**20), ("GB", 10**9), ("MB", 10**6)):
        if size % unit_bytes == 0:
            return f"{size // unit_bytes}{unit}"
    return f"{size}B"


def list_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def read_parent_pid(pid: int) -> int | None:
    """Returns None if the process has exited."""
    fields = _read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return int(fields[1]) if fields else None


def _read_proportional_kib(pid: int) -> int:
    """Returns the resident size instead for a process that is not dumpable, and on Linux before 5.3."""
    rollup = _read_fields(f"/proc/{pid}/smaps_rollup")
    if _PROPORTIONAL_FIELDS[0] in rollup:
        return _sum_fields(rollup, _PROPORTIONAL_FIELDS)
    return _sum_fields(_read_fields(f"/proc/{pid}/status"), _RESIDENT_FIELDS)


def _sum_fields(fields: dict[bytes, bytes], names: tuple[bytes, ...]) -> int:
    return sum(int(fields[name].split()[0]) for name in names if name in fields)


def _read_fields(path: str) -> dict[bytes, bytes]:
    return dict(line.partition(b":")[::2] for line in _read_file(path).split(b"\n"))


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
