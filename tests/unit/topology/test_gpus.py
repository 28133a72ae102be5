"""Links between GPUs: the real pynvml over a stand-in for NVML, and a stand-in for amdsmi."""

import json
import os
import pickle
import subprocess
import sys
from importlib.util import find_spec
from itertools import permutations
from pathlib import Path

import pytest

from plait.topology.gpus import amd, describe, discover_gpus, nvidia

BUSES = [f"0000:{0x1A + 0x10 * gpu:02x}:00.0" for gpu in range(8)]
NVLINK = 26.562e9 * 0.8

# pynvml loads its library once for a process, so one child answers for all boards.
SERVER = """
import ctypes, os, pickle, sys
from plait.topology.gpus import discover_gpus

users = ctypes.c_int.in_dll(ctypes.CDLL("libnvidia-ml.so.1"), "users")
answers = {}
for case, (os.environ["NVML_BOARD"], buses) in pickle.load(sys.stdin.buffer).items():
    answers[case] = discover_gpus("nvidia", buses)
    assert users.value == 0, case
pickle.dump(answers, sys.stdout.buffer)
"""
CASES = {
    "switch": ("switch", BUSES),
    "pairs": ("pairs", BUSES[:4]),
    "reordered": ("pairs", [BUSES[1], BUSES[4], BUSES[0]]),
    "pcie": ("", BUSES),
    "shared": ("pairs", [BUSES[0], BUSES[1], BUSES[0]]),
    "one": ("switch guest", BUSES[:1] * 2),
    "guest": ("switch guest", BUSES[:2]),
    "garbled": ("switch guest garbled", BUSES[:2]),
    "common": ("pairs common", BUSES[:2]),
    "rateless": ("pairs rateless", BUSES[:2]),
    "mute": ("switch mute", BUSES[:2]),
    "down": ("switch down", BUSES[:2]),
    "hidden": ("switch hidden", BUSES),
    "hidden peer": ("pairs hidden", BUSES[:2]),
}


def python(*arguments, env=None, input=None):
    command, env = [sys.executable, *arguments], os.environ | (env or {})
    done = subprocess.run(command, env=env, input=input, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout


@pytest.fixture(scope="module")
def with_nvml(tmp_path_factory):
    if not find_spec("pynvml"):
        pytest.skip("nvidia-ml-py is not installed")
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).with_name("nvml.c")
    command = ["cc", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(command, check=True, timeout=60)
    paths = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join(paths)}


@pytest.fixture(scope="module")
def boards(with_nvml):
    return pickle.loads(python("-c", SERVER, env=with_nvml, input=pickle.dumps(CASES)))


def route(topology, a, b):
    """The switches on the way, and the bandwidth of the slowest link."""
    links = [topology.links[number] for number in topology.routes.between(a, b)]
    switches = [topology.vertex_name(link.target) for link in links[:-1]]
    return switches, pytest.approx(min(link.bandwidth for link in links))


def assumes(topology, words):
    return any(words in sentence for sentence in topology.assumptions)


def check(topology, ranks):
    assert topology.hosts == (0,) * ranks and len(set(topology.labels)) == ranks
    assert all(topology.has_link(a, b) for a, b in permutations(range(ranks), 2))
    assert not any(link.transport for link in topology.links)


@pytest.mark.parametrize("case", CASES)
def test_every_pair_has_a_direct_route(boards, case):
    check(boards[case], len(CASES[case][1]))


def test_nvswitch_has_all_links_that_are_up(boards):
    board = boards["switch"]
    assert board.name == "8 GPUs on NVSwitch"
    assert route(board, 0, 6) == (["NVSwitch"], 18 * NVLINK)
    assert route(board, 0, 7) == (["NVSwitch"], 17 * NVLINK)


def test_pairs_have_nvlink_and_the_rest_pcie(boards):
    board = boards["pairs"]
    assert board.name == "4 GPUs on NVLink and PCIe"
    assert route(board, 0, 1) == route(board, 3, 2) == ([], 4 * NVLINK)
    assert route(board, 1, 2) == (["PIX0", "CPU0", "PIX2"], 48e9)
    assert route(boards["reordered"], 0, 2) == ([], 4 * NVLINK)
    assert route(boards["reordered"], 0, 1)[1] == 16e9


def test_pcie_follows_the_common_ancestor_and_the_width(boards):
    board = boards["pcie"]
    assert board.name == "8 GPUs on PCIe" and not assumes(board, "unknown")
    assert route(board, 0, 1) == (["PIX0"], 48e9)
    assert route(board, 2, 3) == (["PIX2"], 24e9)
    assert route(board, 0, 4) == (["PIX0", "CPU0", "CPU1", "PIX4"], 16e9)


def test_ranks_on_one_gpu_are_joined_by_its_memory(boards):
    board = boards["shared"]
    assert (board.name, boards["one"].name) == ("2 GPUs on NVLink", "1 GPU")
    assert route(board, 0, 2) == route(boards["one"], 0, 1) == ([], 3352.32e9)
    assert route(board, 0, 1) == route(board, 2, 1) == ([], 4 * NVLINK)


@pytest.mark.parametrize("case", ["guest", "garbled"])
def test_a_virtual_machine_has_nvswitches_that_it_cannot_see(boards, case):
    assert route(boards[case], 0, 1) == (["NVSwitch"], 18 * NVLINK)
    assert assumes(boards[case], "has no PCI address")


def test_an_older_driver_gives_one_speed_or_none(boards):
    assert route(boards["common"], 0, 1) == ([], 4 * NVLINK)
    assert route(boards["rateless"], 0, 1) == ([], 4 * 20.6e9)
    assert assumes(boards["rateless"], "gives no speed")


@pytest.mark.parametrize(("case", "words"), [("mute", "unknown"), ("down", "Driver Not Loaded")])
def test_without_answers_it_is_typical_pcie(boards, case, words):
    assert boards[case].name == "2 GPUs on PCIe" and assumes(boards[case], words)
    assert route(boards[case], 0, 1) == (["CPU0"], 24e9)


def test_a_hidden_gpu_leaves_the_others_as_they_are(boards):
    board = boards["hidden"]
    assert board.name == "8 GPUs on NVSwitch and PCIe" and assumes(board, f"not see {BUSES[0]}")
    assert route(board, 0, 1) == (["CPU0"], 24e9)
    assert route(board, 1, 4) == (["NVSwitch"], 18 * NVLINK)
    assert board.nodes == (0, 0, 0, 0, 1, 1, 1, 1)
    assert route(boards["hidden peer"], 0, 1) == ([], 4 * NVLINK)


def test_plait_topo_lists_them(with_nvml):
    env = with_nvml | {"NVML_BOARD": "switch"}
    text = python("-m", "plait", "topo", env=env).decode()
    assert "GPUs of host 0: 8 GPUs on NVSwitch\n" in text
    assert "  GPU7          Stand-in H100, 0000:8a:00.0\n" in text
    assert "  link          GPU0 to PIX0 at 48 GB/s, NVSwitch at 382.5 GB/s\n" in text
    found = json.loads(python("-m", "plait", "topo", "--json", env=env))["ranks"][0]["gpus"][0]
    assert [gpu["bus"] for gpu in found["devices"]] == BUSES
    assert {"between": ["GPU0", "PIX0"], "speed": 8 * 48e9} in found["links"]


@pytest.mark.skipif(nvidia.has_driver() or amd.has_driver(), reason="this host has a GPU driver")
def test_without_a_driver_plait_topo_imports_no_library():
    source = (
        "import json, sys, plait, plait.runtime.survey as s\n"
        "with plait.init() as comm: print(json.dumps([*s.survey(comm)['ranks'][0], *sys.modules]))"
    )
    assert not {"gpus", "pynvml", "amdsmi"} & set(json.loads(python("-c", source)))


class AmdSmi:
    """Four GPUs, two to a NUMA node. `xgmi` has the MB/s of each pair that xGMI joins."""

    def __init__(self, xgmi, gfx="gfx90a"):
        self.xgmi, self.gfx, self.running = xgmi, gfx, False

    def amdsmi_init(self):
        self.running = True

    def amdsmi_shut_down(self):
        self.running = False

    def amdsmi_get_processor_handles(self):
        if not self.running:
            raise RuntimeError("AMDSMI_STATUS_NOT_INIT")
        return [0, 1, 2, 3]

    def amdsmi_get_gpu_device_bdf(self, gpu):
        return BUSES[gpu]

    def amdsmi_get_gpu_asic_info(self, gpu):
        return {"market_name": "Stand-in MI", "target_graphics_version": self.gfx}

    def amdsmi_get_gpu_vram_info(self, gpu):
        return {"vram_max_bandwidth": "N/A" if gpu else 5300}

    def amdsmi_get_pcie_info(self, gpu):
        return {"pcie_static": {"max_pcie_width": 16, "pcie_interface_version": 5}}

    def amdsmi_topo_get_numa_node_number(self, gpu):
        return gpu // 2

    def amdsmi_topo_get_link_type(self, a, b):
        return {"hops": 1, "type": 2 if (min(a, b), max(a, b)) in self.xgmi else 1}

    def amdsmi_get_minmax_bandwidth_between_processors(self, a, b):
        most = self.xgmi[min(a, b), max(a, b)]
        return {"min_bandwidth": min(most, 50000), "max_bandwidth": most}


@pytest.fixture
def on_amd(monkeypatch):
    def discover(library, buses=BUSES[:4]):
        monkeypatch.setitem(sys.modules, "amdsmi", library)
        was_running = library.running
        topology = discover_gpus("amd", buses)
        check(topology, len(buses))
        assert library.running == was_running
        return topology

    return discover


@pytest.mark.parametrize(
    ("gfx", "stated", "expected"),
    [("gfx942", 64000, 48e9), ("gfx942", 50000, 48e9), ("gfx908", 0, 24e9)],
)
def test_xgmi_joins_every_pair(on_amd, gfx, stated, expected):
    board = on_amd(AmdSmi(dict.fromkeys(permutations(range(4), 2), stated), gfx))
    assert board.name == "4 GPUs on xGMI" and route(board, 0, 3) == ([], expected)
    assert assumes(board, "gives no speed") == (not stated)


def test_xgmi_has_wide_and_indirect_pairs(on_amd):
    library = AmdSmi({(0, 1): 200000, (1, 2): 50000, (0, 2): 0})
    board = on_amd(library)
    assert board.name == "4 GPUs on xGMI and PCIe" and assumes(board, "only through others")
    assert (route(board, 0, 1), route(board, 2, 1)) == (([], 150e9), ([], 37.5e9))
    assert route(board, 0, 2) == (["CPU0", "CPU1"], 16e9)
    assert route(board, 2, 3) == (["CPU1"], 48e9)
    assert on_amd(library, [BUSES[0], BUSES[2]]).name == "2 GPUs on PCIe"


def test_amd_gpus_may_be_shared_or_unseen(on_amd):
    board = on_amd(AmdSmi({}), [BUSES[0], BUSES[0], BUSES[1], BUSES[1], BUSES[7]])
    assert (route(board, 0, 1), route(board, 2, 3)) == (([], 5300e9), ([], 1e12))
    assert route(board, 0, 4) == (["CPU0"], 24e9) and assumes(board, f"not see {BUSES[7]}")


def test_amd_smi_stays_up_for_another_user(on_amd):
    library = AmdSmi({(0, 1): 50000})
    library.amdsmi_init()
    assert on_amd(library, BUSES[:2]).name == "2 GPUs on xGMI"


@pytest.mark.parametrize("query", [n for n in vars(AmdSmi) if "_get_" in n or n == "amdsmi_init"])
def test_any_amd_query_may_be_unsupported(on_amd, query):
    def refuse(*arguments):
        raise RuntimeError("Error code:\n\t2 | AMDSMI_STATUS_NOT_SUPPORTED")

    library = AmdSmi({(0, 1): 50000})
    setattr(library, query, refuse)
    assert "\n" not in "".join(on_amd(library).assumptions)


def test_amd_gpus_are_described(monkeypatch):
    monkeypatch.setitem(sys.modules, "amdsmi", AmdSmi({(0, 1): 50000}))
    monkeypatch.setattr(amd, "has_driver", lambda: True)
    monkeypatch.setattr(nvidia, "has_driver", lambda: False)
    [found] = describe()
    assert found["devices"][1] == {"name": "GPU1", "bus": BUSES[1], "model": "Stand-in MI"}
    assert found["links"][0] == {"between": ["GPU0", "GPU1"], "speed": 8 * 37.5e9}


@pytest.mark.parametrize(("vendor", "words"), [("nvidia", "NVML"), ("amd", "SMI"), ("x", "'x'")])
def test_without_a_library_it_is_typical_pcie(monkeypatch, vendor, words):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    board = discover_gpus(vendor, [BUSES[0], "nonsense", BUSES[0].upper()])
    check(board, 3)
    assert board.name == "2 GPUs on PCIe" and assumes(board, words)
    assert (route(board, 0, 1), route(board, 0, 2)) == ((["CPU0"], 24e9), ([], 1e12))
    assert discover_gpus(vendor, BUSES[:1]).name == "1 GPU"
    assert discover_gpus(vendor, []).ranks == 0


def test_amdsmi_without_its_c_library_prints_nothing(monkeypatch, tmp_path, capsys):
    (tmp_path / "amdsmi.py").write_text("print('Unable to find it'); {}['libamd_smi.so']")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "amdsmi", raising=False)
    assert assumes(discover_gpus("amd", BUSES[:2]), "libamd_smi.so")
    assert capsys.readouterr().out == ""
