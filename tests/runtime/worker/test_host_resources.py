import pytest

from autoparallel.runtime.worker.host_resources import CpuAllocation, HostInfo, divide_cpus, read_cpu_quotas

EIGHT_CORES = list(range(8))


@pytest.mark.parametrize(
    ("hosts", "threads", "expected"),
    [
        ([("a", EIGHT_CORES)] * 2, None, CpuAllocation(1, 4, [4, 5, 6, 7])),
        ([("a", EIGHT_CORES)] * 3, 1, CpuAllocation(2, 1, [6, 7])),
        ([("a", EIGHT_CORES)] * 3, 3, CpuAllocation(2, 3, [])),
        ([("a", [0, 1])] * 3, None, CpuAllocation(2, 1, [])),
        ([("a", EIGHT_CORES), ("b", EIGHT_CORES)] * 2, None, CpuAllocation(1, 4, [4, 5, 6, 7])),
        ([("a", [0, 1]), ("a", [2, 3])], None, CpuAllocation(1, 2, [2, 3])),  # a launcher has bound them
    ],
)
def test_ranks_divide_cores_and_devices_of_a_host(hosts, threads, expected):
    assert divide_cpus([HostInfo(*host) for host in hosts], len(hosts) - 1, threads) == expected


@pytest.mark.parametrize(
    ("quotas", "threads", "expected"),
    [
        ([{"job": 4.5}] * 2, None, CpuAllocation(1, 2, [4, 5, 6, 7])),
        ([{"job": 4}] * 2, 3, CpuAllocation(1, 3, [])),
        ([{"job": 1.5}] * 2, None, CpuAllocation(1, 1, [])),
        ([{"job": 64}] * 2, None, CpuAllocation(1, 4, [4, 5, 6, 7])),
        ([{"first": 3}, {"second": 3}], None, CpuAllocation(1, 3, [4, 5, 6, 7])),
        ([{"job": 4, "first": 3}, {"job": 4, "second": 3}], None, CpuAllocation(1, 2, [4, 5, 6, 7])),
    ],
)
def test_ranks_divide_the_cpu_quotas_that_they_share(quotas, threads, expected):
    assert divide_cpus([HostInfo("a", EIGHT_CORES, quota) for quota in quotas], 1, threads) == expected


@pytest.mark.parametrize(
    ("membership", "root", "kind", "files", "quotas"),
    [
        ("0::/a/b", "/", "cgroup2 none rw", {"a/b/cpu.max": "max 100", "a/cpu.max": "250 100"}, [2.5]),
        ("0::/a", "/", "cgroup2 none rw", {"a/cpu.max": "300 100", "cpu.max": "50 100"}, [3, 0.5]),
        ("0::/a", "/other", "cgroup2 none rw", {"cpu.max": "50 100"}, []),
        ("2:cpu,cpuacct:/pod", "/pod", "cgroup none rw,cpu", {"cpu.cfs_quota_us": 200, "cpu.cfs_period_us": 100}, [2]),
        ("2:cpu:/", "/", "cgroup none rw,cpu", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100}, []),
    ],
)
def test_quotas_are_read_up_the_hierarchy(tmp_path, membership, root, kind, files, quotas):
    assert read_cpu_quotas(tmp_path) == {}
    (tmp_path / "cgroup").write_text(f"3:cpuset:/elsewhere\n{membership}\n")
    (tmp_path / "mountinfo").write_text(f"1 0 0:1 / / rw - ext4  rw\n2 1 0:2 {root} {tmp_path} rw shared:9 - {kind}\n")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(read_cpu_quotas(tmp_path).values()) == quotas
