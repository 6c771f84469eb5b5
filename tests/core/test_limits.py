"""How much memory a run may take."""

import torch

from lit_efficient.core import limits


def test_a_version_1_container_and_its_parent(tmp_path, monkeypatch):
    for folder, limit in (("memory/pod", 5000), ("memory/pod/job", 2**62)):
        (tmp_path / folder).mkdir(parents=True)
        files = {"limit_in_bytes": limit, "usage_in_bytes": 3000, "stat": "total_inactive_file 500"}
        for name, text in files.items():
            (tmp_path / folder / f"memory.{name}").write_text(f"{text}\n")
    (tmp_path / "own").write_text("5:cpu,cpuacct:/pod/job\n4:memory:/pod/job\n")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    assert (limits.total_memory(torch.device("cpu")), limits.free_memory(torch.device("cpu"))) == (5000, 2500)


def test_a_users_limit_on_cuda_has_one_margin(monkeypatch):
    state = {
        "mem_get_info": (70e9, 80e9),
        "memory_allocated": 1e9,
        "memory_reserved": 1e9,
        "get_per_process_memory_fraction": 0.1,
    }
    for name, value in state.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    monkeypatch.setattr(limits, "total_memory", lambda device: 80e9)
    assert limits.find_limit(8 * 10**9, torch.device("cuda"), 9 * 10**8, 1) == limits.Limit(8e9, 7.36e9, is_users=True)
