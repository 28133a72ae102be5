"""Plait's, NCCL's and nvidia-smi's descriptions of machines."""

import io
import re
from dataclasses import replace
from pathlib import Path

import pytest

import plait
from plait.formats.topologies import loading
from plait.planner.cost.links import with_links
from plait.topology import Link, Network, Topology, parse
from tests.support import public

MANUAL = (Path(__file__).parents[3] / "docs/reference/topologies.md").read_text()
TOML = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]

XML = """\
<system version="1">
  <cpu numaid="0" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="85">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="8 GT/s" link_width="16">
      <pci busid="0000:11:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="0" sm="80" rank="1">
          <nvlink target="0000:12:00.0" count="2" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:12:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="1" sm="80" rank="0">
          <nvlink target="0000:11:00.0" count="2" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:13:00.0" class="0x020700" link_speed="16 GT/s" link_width="8">
        <nic><net name="ib0" dev="0" speed="40000"/></nic>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="85">
    <pci busid="0000:81:00.0" class="0x030200" link_speed="16 GT/s" link_width="16">
      <gpu dev="2" sm="80" rank="2"/>
    </pci>
  </cpu>
</system>
"""

SMI = (
    "\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n"
    "GPU0\t X \tNV2\tSYS\tPIX\t0-7\t0\t\tN/A\n"
    "GPU1\tNV2\t X \tSYS\tNODE\t0-7\t0\t\tN/A\n"
    "GPU2\tSYS\tSYS\t X \tSYS\t8-15\t1\t\tN/A\n"
    "NIC0\tPIX\tNODE\tSYS\t X \n"
    "\nLegend:\n\n  X    = Self\n  NV#  = A set of # NVLinks\n\nNIC Legend:\n\n  NIC0: mlx5_0\n"
)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, options=""):
        Path("file").write_bytes(content.encode() if isinstance(content, str) else content)
        return plait.load_topology("file" + options)

    return load


def rates(topology, sender=0):
    """GB/s from one rank to each other."""
    routes = (topology.routes.between(sender, b) for b in range(topology.ranks) if b != sender)
    return [min(topology.links[k].bandwidth for k in route) / 1e9 for route in routes]


def assumes(topology, words):
    return any(words in sentence for sentence in topology.assumptions)


def test_the_manuals_file(load):
    machine = load(TOML)
    assert (machine.name, machine.labels, machine.switches) == ("file", ("a", "b", "c"), ("top",))
    assert Link(0, 1, 5e-7, 50e9) in machine.links
    assert (rates(machine), rates(machine, 1)) == ([50, 1.25], [12.5, 1.25])
    tables = "plait-topology = 1\nranks = 2\n[[links]]\nbetween = [1, 0]\n"
    assert load(tables).links == parse("line:2").links


@pytest.mark.parametrize(
    "topology",
    [
        parse("ring:1"),
        parse("torus:3x2,fail=0to1,slow=1-2:1Mbit/s:3ms,transport=fabric"),
        parse("dgx1,transport=shm,hosts=2,nics=2,hosts=3,between=switch"),
        replace(plait.topology.line(2, latency=1 / 3, bandwidth=1e9 / 7), labels=('"\\', "🙂")),
        Topology((0, 0, 1), 1.5, Network("fabric", 1e11, 2, True, True), (0, 1, 0), 1 << 20),
        with_links(Topology((0, 0, 1), network=Network(speed=float("inf")))),
    ],
    ids=str,
)
def test_any_topology_reads_back_equal(load, topology):
    assert load(plait.to_toml(topology)) == topology


def test_nccl_xml(load):
    machine = load(XML)
    assert machine.labels == ("GPU1", "GPU0", "GPU2")
    assert (machine.hosts, machine.nodes, rates(machine)) == ((0, 0, 0), (0, 0, 1), [40, 10])
    assert rates(load(XML, ",hosts=2")) == [40, 10, 5, 5, 5]
    assert rates(load(XML, ",fail=GPU0-GPU1")) == [24, 10]
    assert load(plait.to_toml(machine)) == machine


def test_other_fast_links(load):
    switched = load(XML.replace('count="2" tclass="0x030200"', 'count="6" tclass="0x068000"'))
    assert (switched.switches[-1], rates(switched)[0]) == ("NVSwitch", 120)
    assert rates(load(XML.replace("nvlink", "xgmi").replace('sm="80"', 'gcn="910"')))[0] == 72
    assert rates(load(re.sub("<nvlink.*/>", '<c2c bw="40000" count="5"/>', XML)))[0] == 200
    lost = load(re.sub('target="[^"]*"', 'target="0000:11:00.0"', XML).replace(' rank="0"', ""))
    assert (lost.ranks, assumes(lost, "to itself"), assumes(lost, "count from 0")) == (2, 1, 1)
    assert load(XML.replace('numaid="1"', 'numaid="0" host_hash="0x1"')).hosts == (0, 0, 1)


def test_bare_pci_trees_say_what_was_assumed(load):
    bare = load(re.sub(r"(?s)<gpu[^>]*/>|<gpu.*?</gpu>|<nic>.*?</nic>", "", XML))
    assert rates(bare) == [24, 10]
    assert assumes(bare, "lists no NVLink") and assumes(bare, "order of PCI addresses")
    switch = '<pci busid="{}"><pci link_speed="32 GT/s" link_width="16"/><pci/></pci>'
    empty = load(f"<system><cpu>{switch.format(1)}{switch.format(2)}</cpu></system>")
    assert (rates(empty), [rate for _, rate in empty.nics]) == ([48], [96e9, 96e9])
    assert assumes(empty, "lists no GPUs")


def test_nvidia_smi(load):
    machine = load(SMI)
    assert (machine.nodes, rates(machine)) == ((0, 0, 1), [40, 16])
    assert machine.switches == ("CPU0", "PIX0", "NIC0", "CPU1")
    for pasted in (SMI.expandtabs(), SMI.replace("\x1b", ""), SMI.replace("\x1b", "^[")):
        assert load(pasted) == machine


@pytest.mark.parametrize(
    ("gpus", "count", "switched"), [(4, 6, False), (4, 12, True), (2, 18, False)]
)
def test_an_nvswitch_is_inferred(load, gpus, count, switched):
    names = [f"GPU{gpu}" for gpu in range(gpus)]
    rows = [[a, *("X" if a == b else f"NV{count}" for b in names)] for a in names]
    machine = load("\n".join(map(" ".join, [names, *rows])))
    assert ("NVSwitch" in machine.switches, rates(machine)[0]) == (switched, 20 * count)


@pytest.mark.parametrize("text", [TOML, XML, SMI], ids=["toml", "xml", "smi"])
def test_files_as_people_save_them(load, text):
    logged = f"me@box:~$ cat it\nINFO <start>\n{text}2026-01-02 10:00:00 done\nme@box:~$ "
    forms = [text.encode("utf-8-sig"), text.encode("utf-16"), text.replace("\n", "\r\n"), logged]
    forms.append(f'<?xml version="1.0"?>\n<!-- <system> -->\n{text}')
    forms += [] if text is XML else [text.replace("= ", "=\N{NO-BREAK SPACE}")]
    assert {load(form) for form in forms} == {load(text)}


BAD = [
    ("", "file is empty"),
    (b"\x00\xff\x01binary", "is not a topology"),
    ("<algo name='x'/>", "first element is <algo>"),
    (TOML.partition("\n")[2], "lacks the line"),
    (TOML.replace("= 1", "= 2"), ":1: .*version 1"),
    (TOML.replace('"top"]\n', '"top"\n'), ":4: bad TOML"),
    (TOML + "bandwidth 1GB/s", ":12: bad TOML"),
    (TOML.replace("latency =", "delay =", 1), ":4: .*unknown key 'delay'"),
    (TOML.replace('"2us"', "2"), ":4: latency: '2' is not a time"),
    (TOML.replace("10Gbit/s", "10gbps"), ":9: link 3: .*bytes or in bits"),
    (TOML.replace('["b", "top"]', '["b", 3]'), ":8: link 2: 3 is neither"),
    (TOML.replace('["b", "top"]', '["top", "a"]'), ":8: link 2: .*twice"),
    (TOML.replace('to = "b"', "to = 0"), ":10: link 4: .*different ends"),
    (TOML.replace('to = "b", ', ""), ":10: link 4: write either"),
    (TOML.replace('["top"]', '["a"]'), ":3: .*named 'a'"),
    (TOML + "hosts = [0]", ":12: hosts: .*each of 3"),
    (TOML + "sides = [2, 2]", ":12: sides: .*product"),
    ("plait-topology = 1\nranks = 2", "links: this key is missing"),
    ("plait-topology = 1\nranks = 99999999999", ":2: .*up to 4096"),
    ("plait-topology = 1\nranks = " + "[" * 5000, "bad TOML"),
    (XML[:-30], "cut short"),
    (XML + XML, ":25: a second <system>"),
    ('<!DOCTYPE s [<!ENTITY e "x">]>\n' + XML.replace("ib0", "&e;"), ":16: .*never expanded"),
    (XML.replace('rank="2"', 'rank="0"'), ":21: line 10 has rank 0 too"),
    (XML.replace('count="2"', 'count="two"'), ":11: count must be a whole number"),
    (XML.replace("0000:81", "0000:11"), ":20: a second GPU"),
    ("<system><gpu/></system>", "belongs directly inside a <pci>"),
    ("<system><cpu/></system>", "no GPU"),
    ("<system><cpu>" + "<pci>" * 100, "nested 64 deep"),
    (SMI + SMI, ":15: a second table"),
    (SMI.replace("NV2", "NV4", 1), ":3: row GPU1 has NV2 under GPU0, but row GPU0 has NV4"),
    (SMI.replace("NODE", "\x07", 1), r":3: row GPU1 has '\\x07' under NIC0"),
    (SMI.replace("\tGPU2\tNIC0", ""), ":2: .*more cells"),
    (SMI[: SMI.index("GPU2\tSYS")], ":3: the row of GPU2 is missing"),
]


@pytest.mark.parametrize(("content", "reason"), BAD, ids=[reason for _, reason in BAD])
def test_bad_files_name_the_cause_and_the_line(load, content, reason):
    with pytest.raises(ValueError, match=reason):
        load(content)


def test_names_are_safe_to_print(load):
    assert load(TOML.replace('top"', '\\u001b[2J"')).switches == ("?[2J",)
    assert "a??b" in load(XML.replace("ib0", "a&#10;&#x202e;b")).switches
    assert "N?C" in load(SMI.replace("NIC0", "N\x07C")).switches


def test_sources_and_options(load, monkeypatch):
    changed = load(SMI, ",bandwidth=1GB/s,latency=4us,hosts=2,slow=0-1:1MB/s")
    assert plait.load_topology(changed.name) == changed
    assert Link(3, 4, 4e-6, 1e9) in changed.links
    Path("a,b=c").write_text(TOML)
    assert plait.load_topology("a,b=c,hosts=2").ranks == 6
    assert plait.load_topology(Path("a,b=c")).ranks == 3
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(XML.encode())))
    assert plait.load_topology("-,hosts=3").ranks == 9
    assert plait.load_topology("ring:4,fail=0-1") == parse("ring:4,fail=0-1")
    with pytest.raises(ValueError, match=r"unknown topology 'star:4'.*or name a file"):
        plait.load_topology("star:4")
    with pytest.raises(FileNotFoundError):
        plait.load_topology("absent.xml,hosts=2")
    monkeypatch.setattr(loading, "MAX_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="limit of 1 MiB"):
        load(TOML + " " * (1 << 20))


@public.needs_data
@pytest.mark.parametrize(
    ("name", "ranks", "best", "worst"),
    [
        ("aws-p4d-24xl-topo.xml", 8, 12, 10),
        ("aws-p5.48xl-topo.xml", 8, 48, 16),
        ("azure-ncv4-topo.xml", 4, 12, 12),
        ("azure-ndv2-topo.xml", 8, 24, 10),
        ("azure-ndv4-topo.xml", 8, 24, 16),
        ("rccl-topo_16p1h.xml", 16, 144, 12),
        ("rccl-topo_4p_940.xml", 4, 48, 48),
        ("rccl-topo_8p6l_4nic.xml", 8, 24, 16),
        ("rccl-topo_8p_940.xml", 8, 48, 48),
        ("rccl-topo_8p_pcie.xml", 8, 12, 12),
        ("smi-2gpu-nvlink.txt", 2, 40, 40),
        ("smi-4gpu-pcie-nics.txt", 4, 24, 16),
        ("smi-8xa100.txt", 8, 240, 240),
        ("smi-8xh100.txt", 8, 360, 360),
    ],
)
def test_public_files(load, name, ranks, best, worst):
    machine = plait.load_topology(public.DATA / "topologies" / name)
    assert (machine.ranks, max(rates(machine)), min(rates(machine))) == (ranks, best, worst)
    assert load(plait.to_toml(machine)) == machine
