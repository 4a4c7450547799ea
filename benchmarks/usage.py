"""What the workers and this process have used. Linux only."""

import os
import re
from pathlib import Path

from testproject.rig import Rig


def worker_pids(rig: Rig) -> list[int]:
    """The first worker's main process, and then its pool."""
    parent = rig.processes[0].pid
    return [parent, *map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split())]


def reset_own_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _megabytes(pid: int, field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def peak_megabytes(pid: int) -> int:
    return int(_megabytes(pid, "VmHWM"))


def resident_megabytes(pid: int) -> float:
    return _megabytes(pid, "VmRSS")


def cpu_seconds(pids: list[int]) -> float:
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(own[11]) + int(own[12]) for own in fields) / os.sysconf("SC_CLK_TCK")
