import os

import pytest

from slutune.execution.cpu_count import count_available_cpus

V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("cgroup_files", "expected_count"),
    [
        pytest.param({}, 8, id="no_cgroup"),
        pytest.param({"cpu.max": "250000 100000\n"}, 2, id="v2_quota"),
        pytest.param({"cpu.max": "50000 100000\n"}, 1, id="v2_quota_below_one_cpu"),
        pytest.param({"cpu.max": "1600000 100000\n"}, 8, id="v2_quota_above_affinity"),
        pytest.param({"cpu.max": "max 100000\n"}, 8, id="v2_no_quota"),
        pytest.param({"cpu/cpu.cfs_quota_us": "300000\n"} | V1_PERIOD, 3, id="v1_quota"),
        pytest.param({"cpu/cpu.cfs_quota_us": "-1\n"} | V1_PERIOD, 8, id="v1_no_quota"),
    ],
)
def test_cgroup_quota_caps_the_cpu_count(tmp_path, monkeypatch, cgroup_files, expected_count):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    (tmp_path / "cpu").mkdir()
    for name, content in cgroup_files.items():
        (tmp_path / name).write_text(content)
    assert count_available_cpus(tmp_path) == expected_count
