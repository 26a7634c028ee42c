import pytest

from nvrtcpool._base import machine, numbers


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/cpu.max": "50000 100000",
            "sys/fs/cgroup/a/b/cpu.max": "max 100000",
        }
        | {"sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/memory.max": "1048576"},
        {"proc/self/cgroup": "4:memory:/a\n1:cpu,cpuacct:/", "sys/fs/cgroup/memory/a/memory.limit_in_bytes": "1048576"}
        | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100", "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100"},
    ],
)
def test_control_groups_of_both_versions_bound_the_defaults(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.usable_cpus(tmp_path), machine.usable_memory(tmp_path)) == (1, 1 << 20)


@pytest.mark.parametrize(("text", "size"), [("4GiB", 4 << 30), ("4g", 4 << 30), ("1.5 MB", 1_500_000), ("512", 512)])
def test_sizes(text, size):
    assert numbers.parse_size(text, "it") == size
