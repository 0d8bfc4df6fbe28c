"""Sizes as users write them, held against the memory of made-up machines."""

import pytest
import torch

from hicache import FullAttention, InputError, ModelSpec, RecurrentState, host_memory, sizes
from hicache.layout import Layout
from hicache.sizes import Sizes, count_blocks, parse_bytes, plan_sizes

MIB, GIB = 1 << 20, 1 << 30
KV = FullAttention(layers=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16)
STATE = RecurrentState(layers=8, tensors={"ssm": ((MIB,), torch.float32)})
DENSE = Layout(ModelSpec("m", {"kv": KV}), 16)  # Blocks of 2 MiB.
HYBRID = Layout(ModelSpec("m", {"kv": KV, "state": STATE}), 16)  # And rows of 32 MiB.


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, 0),
        (4096, 4096),
        ("4096", 4096),
        ("20GiB", 20 * GIB),
        (" 1.5 gib\n", 3 << 29),
        ("2.3MB", 2_300_000),
    ],
)
def test_bytes(value, expected):
    assert parse_bytes("size", value) == expected


@pytest.mark.parametrize(
    "value", [-1, "-1GiB", 1.5, "1.5", True, None, "", "GiB", "20G", "1e9", "nan", "9" * 5000]
)
def test_what_is_no_size(value):
    with pytest.raises(InputError, match=r"cap is .*; give bytes, such as"):
        parse_bytes("cap", value)
    with pytest.raises(InputError, match=r"host_size is .*'8192tok', or 'auto'"):
        count_blocks(DENSE, device_size="1GiB", host_size=value)


@pytest.mark.parametrize(
    ("layout", "device_size", "host_size", "max_running", "expected"),
    [
        (DENSE, "1GiB", "8200tok", None, Sizes(512, 512, 256)),
        (DENSE, "100TiB", "0tok", 3, Sizes(50 * MIB, 0, 3)),
        (HYBRID, "1GiB", "1GiB", 3, Sizes(512 - 4 * 16, 512, 3)),
        (HYBRID, "1GiB", 0, None, Sizes(512 - 9 * 16, 0, 8)),
        (HYBRID, "8192tok", 0, 100, Sizes(512, 0, 100)),
        (HYBRID, "64GiB", 0, None, Sizes(32768 - 257 * 16, 0, 256)),
    ],
)
def test_counts(layout, device_size, host_size, max_running, expected):
    assert (
        count_blocks(layout, device_size=device_size, host_size=host_size, max_running=max_running)
        == expected
    )


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        (DENSE, {"device_size": 0}, "device_size is 0, too small for one page; give at least 2097152 bytes"),
        (DENSE, {"host_size": "1MiB"}, "host_size is '1MiB', too small"),
        (DENSE, {"device_size": "15tok"}, "at least one page, '16tok'"),
        (DENSE, {"device_size": "9000TiB"}, "give less than"),
        (DENSE, {"device_size": "auto"}, "needs a device"),
        (DENSE, {"max_running": 0}, "max_running is 0"),
        (HYBRID, {"max_running": 32}, "lower max_running"),
        (Layout(ModelSpec("m", {"state": STATE}), 16), {"host_size": "64tok"}, "nothing per token"),
    ],
)
def test_sizes_that_make_no_sense(layout, options, message):
    with pytest.raises(InputError, match=message):
        count_blocks(layout, **{"device_size": "1GiB", "host_size": 0} | options)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """512 GiB, of which 400 are free, and a GPU of 80, of which 60 are."""
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (60 * GIB, 80 * GIB))
    for name in sizes._RANK_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{text}\n")

    write({"proc/meminfo": f"MemTotal:  {512 * MIB} kB\nMemFree:  1 kB\nMemAvailable:  {400 * MIB} kB"})
    return write


def gibibytes(device, device_size="auto", host_size="auto"):
    planned = plan_sizes(DENSE, device=torch.device(device), device_size=device_size, host_size=host_size)
    return planned.device_blocks / 512, planned.host_blocks / 512


def test_auto_is_modest_on_a_cpu_and_leaves_a_gpu_room(machine):
    assert gibibytes("cpu") == (1, 2)
    assert gibibytes("cuda") == (52, 200)
    assert gibibytes("cuda", "1GiB") == (1, 4)


def test_a_size_beyond_the_memory_is_refused(machine):
    with pytest.raises(InputError, match="device_size is '61GiB', which takes 61GiB, but only 60GiB"):
        gibibytes("cuda", "61GiB")
    assert gibibytes("cuda", "50GiB", "400GiB") == (50, 400)
    with pytest.raises(InputError, match="host_size is '400GiB', which takes 400GiB, but only 350GiB"):
        gibibytes("cpu", "50GiB", "400GiB")


CONTAINERS = {
    "v2, limited by its parent": {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/memory.max": 8 * GIB,
        "sys/fs/cgroup/pod/memory.current": 7 * GIB,
        "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {2 * GIB}\nactive_file {GIB}",
    },
    "v1, mounted at its own group": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 5 * GIB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB}",
    },
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_containers_limit_counts(machine, container):
    machine(CONTAINERS[container])
    assert gibibytes("cuda") == (52, 2)
    assert gibibytes("cpu") == (0.5, 0.875)
    with pytest.raises(InputError, match="only 4GiB"):
        gibibytes("cuda", host_size="5GiB")


def test_ranks_share_their_host(machine, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert gibibytes("cuda") == (52, 25)
    with pytest.raises(InputError, match="only 64GiB of memory is free for each of this host's 8 ranks"):
        gibibytes("cuda", host_size="65GiB")


def test_this_machine_has_room_for_auto():
    assert 0 < sum(gibibytes("cpu")) <= 3
