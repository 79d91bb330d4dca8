"""Counts the CPUs that the embedded cluster may use."""

import os
from contextlib import suppress
from pathlib import Path


def count_available_cpus(cgroup_root: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the CPU count of this process's affinity mask, capped by the container's quota."""
    cpu_count = os.process_cpu_count() or 1
    for file_names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with suppress(OSError, ValueError):  # cgroup v2 writes no quota as "max", and v1 as -1.
            fields = " ".join((cgroup_root / name).read_text() for name in file_names).split()
            quota, period = map(int, fields)
            if quota > 0:
                return max(1, min(cpu_count, quota // period))
    return cpu_count
