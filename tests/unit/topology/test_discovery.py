"""What a process finds out about its machine, from real and made-up kernel files."""

import json
import os

import pytest

from plait.topology import containers, discovery, interfaces

CONTAINER_ID = "0123456789abcdef" * 4


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def cache(index, level, kind, size, cores):
    fields = {"level": level, "type": kind, "size": size, "shared_cpu_list": cores}
    return {f"cpu/cpu2/cache/index{index}/{name}": f"{text}\n" for name, text in fields.items()}


@pytest.mark.parametrize(("allowed", "node"), [([0, 9], 0), ([4, 7], 10), ([3, 4], -1)])
def test_the_node_is_the_one_that_holds_every_allowed_core(tmp_path, monkeypatch, allowed, node):
    lists = {0: "0-3,9\n", 2: "\n", 10: "4-7\n"}
    write(tmp_path, {f"node/node{number}/cpulist": text for number, text in lists.items()})
    monkeypatch.setattr(discovery, "allowed_cores", lambda: allowed)
    assert discovery.numa_nodes(tmp_path) == {0: [0, 1, 2, 3, 9], 2: [], 10: [4, 5, 6, 7]}
    assert discovery.numa_node(tmp_path) == node


def test_caches_are_those_for_data(tmp_path, monkeypatch):
    files = cache(0, 1, "Data", "48K", "2") | cache(1, 1, "Instruction", "32K", "2")
    write(tmp_path, files | cache(2, 2, "Unified", "2048K", "2") | cache(3, 3, "", "32M", "0-2"))
    monkeypatch.setattr(discovery, "allowed_cores", lambda: [2, 3])
    expected = [(1, 48 << 10, [2]), (2, 2 << 20, [2]), (3, 32 << 20, [0, 1, 2])]
    assert discovery.caches(tmp_path) == expected
    assert discovery.cache_bytes(2, tmp_path) == 2 << 20
    assert discovery.cache_bytes(3, tmp_path) == 32 << 20


@pytest.mark.parametrize("text", [None, "", "unknown", b"\xff\xfe", "-1"])
def test_missing_and_odd_files_give_defaults(tmp_path, monkeypatch, text):
    if text is not None:
        write(tmp_path, dict.fromkeys([*cache(2, 2, "", "", ""), "cpu/online", "file"], text))
    monkeypatch.setattr(discovery, "allowed_cores", lambda: [2])
    assert discovery.cache_bytes(2, tmp_path) is None
    assert list(discovery.numa_nodes(tmp_path)) == [0]
    assert discovery.processor(tmp_path / "file") == os.uname().machine
    assert discovery.core_quota(tmp_path, tmp_path / "file") == float("inf")
    assert containers.find(tmp_path, {}) is None


def test_processor_names(tmp_path):
    x86 = "processor\t: 0\nmodel name\t: Fast: 9\n\nmodel name\t: Other\n"
    write(tmp_path, {"x86": x86, "arm": "CPU implementer\t: 0x41\nCPU part\t: 0xd40\n"})
    assert discovery.processor(tmp_path / "x86") == "Fast: 9"
    assert discovery.processor(tmp_path / "arm").endswith(" 0x41 0xd40")


@pytest.mark.parametrize(
    ("files", "environment", "pid", "expected"),
    [
        ({}, {}, 4026531836, None),
        ({}, {}, 4026532300, ("namespaces", "mnt:7")),
        ({".singularity.d/env": ""}, {}, 4026531836, ("singularity", "mnt:7")),
        ({".dockerenv": ""}, {"KUBERNETES_SERVICE_HOST": "a"}, 1, ("kubernetes", "mnt:7")),
        (
            {".dockerenv": "", "proc/self/cgroup": f"0::/docker-{CONTAINER_ID}.scope"},
            {},
            4026532300,
            ("docker", "0123456789ab mnt:7"),
        ),
    ],
)
def test_containers_are_recognised(tmp_path, files, environment, pid, expected):
    links = write(tmp_path, files) / "proc/self/ns"
    links.mkdir(parents=True)
    (links / "pid").symlink_to(f"pid:[{pid}]")
    (links / "mnt").symlink_to("mnt:[7]")
    assert containers.find(tmp_path, environment) == expected


def test_the_description_of_this_machine_is_strict_json():
    described = json.loads(json.dumps(discovery.describe(), allow_nan=False))
    assert described["cores"] == sorted(os.sched_getaffinity(0))
    assert {"name": "lo", "address": "127.0.0.1", "speed": None} in described["interfaces"]


def test_an_interface_is_found_by_name_or_address():
    loopback = ("lo", "127.0.0.1", None)
    assert interfaces.choose(["lo", "127.0.0.1"], "127.0.0.9") == [loopback, loopback]
    assert interfaces.holding("::ffff:127.0.0.1") == loopback
    assert interfaces.holding("nowhere") == ("", "nowhere", None)


@pytest.mark.parametrize("name", ["nothing0", "", "fe80::1", "a\0b", "x" * 100])
def test_an_unknown_interface_is_refused_with_the_good_ones(name):
    with pytest.raises(ValueError, match=r"PLAIT_INTERFACE .* lo \(127.0.0.1\)"):
        interfaces.choose(["lo", name], "127.0.0.1")
