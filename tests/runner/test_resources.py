import pytest
from history_files import write

from speedtrap.runner import resources

V1 = "9:name=systemd:/\n4:memory:/slurm/job_7/step_0\n1:cpu,cpuacct:/other\n"
NONE = "9223372036854771712\n"


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        (V1, {"memory/slurm/job_7/step_0/memory.limit_in_bytes": "1000\n"}),
        (
            V1 + "0::/\n",
            {"memory/slurm/job_7/memory.limit_in_bytes": "1000", "memory/memory.limit_in_bytes": NONE},
        ),
        (V1, {"memory/memory.limit_in_bytes": "1000", "memory/other/memory.limit_in_bytes": "10"}),
        ("0::/pods/a:b/main\n", {"pods/a:b/main/memory.max": "max\n", "pods/a:b/memory.max": "1000\n"}),
    ],
)
def test_the_limit_of_our_control_group_counts(tmp_path, monkeypatch, groups, limits):
    monkeypatch.setattr(resources, "_OWN_CGROUPS", write(tmp_path, {"own": groups}) / "own")
    monkeypatch.setattr(resources, "_CGROUPS", write(tmp_path / "groups", limits))
    assert resources.usable_memory() == 900
