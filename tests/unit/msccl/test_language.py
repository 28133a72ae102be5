"""MSCCLang's interface, as its programs use it."""

import random
import re

import numpy as np
import pytest

import plait
from plait.msccl.language import XML, Buffer, Check, Chunk, MSCCLProgram, ReduceChunk, chunk
from plait.msccl.language.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    ReduceScatter,
    SendRecv,
)
from plait.msccl.topologies import fully_connected, line
from tests.unit.formats.machine import fault_of

IN, OUT = Buffer.input, Buffer.output


def program(collective, instances=1, topology=fully_connected, **options):
    return MSCCLProgram("mine", topology(collective.num_ranks), collective, instances, **options)


def right_xml(prog, root=0, dialect="msccl"):
    text = prog.generate_xml(dialect)
    assert prog.check() and fault_of(text, random.Random(0), root) is None
    return text


def types(text):
    return set(re.findall(r'type="(\w+)"', text))


def ring_all_reduce(n, size=1, lanes=lambda owner: {}):
    for owner in range(n):
        c = chunk((owner + 1) % n, IN, owner * size, size)
        for hop in range(2, n + 1):
            c = chunk((owner + hop) % n, IN, owner * size, size).reduce(c, **lanes(owner))
        for hop in range(1, n):
            c = c.copy((owner + hop) % n, **lanes(owner))


@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("kind", [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast])
def test_every_collective_by_way_of_scratch(kind, inplace, instances):
    n, size = 3, 2
    splits, adds = kind in (ReduceScatter, AllToAll), kind in (AllReduce, ReduceScatter)
    givers = [1] if kind is Broadcast else range(n)
    with program(kind(n, size, inplace, *givers[: kind is Broadcast]), instances) as prog:
        held = [
            [chunk(giver, IN, rank * size * splits, size).copy(rank, ("in", 1)) for giver in givers]
            for rank in range(n)
        ]
        for rank, shares in enumerate(held):
            for share in shares[1:] if adds else ():
                shares[0].reduce(share)
            for at, share in enumerate(shares[:1] if adds else shares):
                share.copy(rank, OUT, at * size)
    for dialect in ("msccl", "azure", "rccl"):
        assert f'inplace="{inplace:d}"' in right_xml(prog, root=1, dialect=dialect)


def test_check_gives_a_bool_and_xml_prints(capsys):
    with program(AllReduce(4, 4, True), protocol="LL128") as prog:
        assert Check() is False
        assert "without the contribution" in capsys.readouterr().err
        with pytest.raises(plait.VerificationError):
            XML()
        ring_all_reduce(4)
        assert Check() is True
        XML()
    assert capsys.readouterr() == (right_xml(prog) + "\n", "")
    assert types(right_xml(prog)) == {"s", "rrs", "rrcs", "rcs", "r"}
    assert 'proto="LL128"' in right_xml(prog)


def test_flows_that_go_abreast_get_channels_to_fuse_on():
    with program(AllGather(5, 3, True)) as prog:
        for index in range(15):
            c = chunk(index // 3, OUT, index)
            for hop in range(1, 5):
                c = c.copy((index // 3 + hop) % 5)
    text = right_xml(prog)
    assert 'nchannels="3"' in text and text.count('"rcs"') == 15 * 3


@pytest.mark.parametrize("policy", ["auto", "manual"])
def test_long_steps_never_wait_for_each_other_in_a_circle(policy, tmp_path):
    with program(AllReduce(3, 12, True), threadblock_policy=policy) as prog:
        ring_all_reduce(3, 4, lambda owner: {"sendtb": 0, "recvtb": 0})
    (tmp_path / "ring.xml").write_text(right_xml(prog))
    assert plait.check(tmp_path / "ring.xml").warnings == []


def test_fusion_can_be_turned_off():
    with program(AllReduce(4, 4, True), instr_fusion=False) as prog:
        ring_all_reduce(4)
    assert types(right_xml(prog)) == {"s", "rrc", "r"}


def test_different_orders_get_a_warning(capsys):
    with program(AllReduce(3, 1, False)):
        for rank in range(3):
            total = chunk(rank, IN, 0).copy(rank, OUT, 0)
            total.reduce(chunk((rank + 1) % 3, IN, 0)).reduce(chunk((rank + 2) % 3, IN, 0))
        assert Check()
    assert "different orders" in capsys.readouterr().err


def test_manual_thread_blocks_and_channels_are_kept():
    def lanes(owner):
        return {"sendtb": 10 * (owner % 2), "recvtb": 10 * (owner % 2), "ch": 2 - owner % 2}

    with program(AllReduce(4, 4, True), 2, threadblock_policy="manual") as prog:
        ring_all_reduce(4, lanes=lanes)
    blocks = re.findall(r'<tb id="(\d)" send="1" recv="3" chan="(\d)"', right_xml(prog))
    assert blocks == [("0", "2"), ("1", "5"), ("2", "1"), ("3", "4")]


def test_thread_blocks_without_a_channel_never_share_a_connection():
    with program(AllReduce(4, 4, True), threadblock_policy="manual") as prog:
        ring_all_reduce(4, lanes=lambda owner: {"sendtb": owner, "recvtb": owner})
    assert 'nchannels="4"' in right_xml(prog)


@pytest.mark.parametrize("interleaved", [False, True])
def test_instances_are_right_where_steps_differ_in_length(interleaved):
    with program(AllGather(4, 1, True), 2, interleaved_replication=interleaved) as prog:
        for size in (1, 2):
            for rank in range(4):
                chunk(rank, OUT, rank // size * size, size).copy(rank ^ size)
    right_xml(prog)


def test_a_store_stays_if_a_part_of_it_is_needed():
    with program(AllReduce(2, 2, True)) as prog:
        chunk(1, IN, 0, 2).reduce(chunk(0, IN, 0, 2)).copy(0)
        chunk(0, IN, 0).copy(1)
    assert "rrs" not in types(right_xml(prog))


def test_a_step_is_cut_to_the_longest_that_a_loader_takes():
    with program(AllReduce(2, 200, True)) as prog:
        ring_all_reduce(2, 100)
    assert set(re.findall(r'cnt="([1-9]\d*)"', right_xml(prog))) == {"71", "29"}


def test_a_lane_that_the_program_fixes_may_be_too_long():
    with program(AllReduce(40, 40, True)) as prog:
        ring_all_reduce(40, lanes=lambda owner: {"ch": 0})
        assert Check()
    with pytest.raises(ValueError, match=r"steps in a thread block is 64, but .* has 79"):
        prog.generate_xml("azure")
    assert 'nchannels="1"' in prog.generate_xml("azure", limits=False)


def test_references():
    with program(AllToAll(2, 2, False)):
        whole = chunk(np.int64(1), IN, 0, 4)
        first, second = whole.split(2)
        assert (second.rank, second.buffer, second.index, second.size) == (1, IN, 2, 2)
        assert chunk(1, IN, 3).group(chunk(1, IN, 0)) == whole == first.group(second)
        assert chunk(0, OUT, 0) is None and whole.copy(1) is None
        assert [part.copy(0, "inbox").index for part in (second, first)] == [0, 2]
        old = chunk(0, "inbox", 0, 2)
        assert (old.get_origin_rank(), old.get_origin_index(1)) == (1, 3)
        first.copy(0, "inbox", 0)
        assert (old.get_dst_rank(), old.get_dst_index(1)) == (0, 3)
        assert first.copy(0).buffer is IN


class Scan(Collective):
    def init_buffers(self):
        return [{IN: [Chunk(rank, 0)], OUT: [None]} for rank in range(self.num_ranks)]

    def check(self, prog):
        print("checking")
        sums = [ReduceChunk(-1, [Chunk(r, 0) for r in range(n + 1)]) for n in range(self.num_ranks)]
        return all(prog.buffers[n][OUT][0] == sums[n] for n in range(1, self.num_ranks))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("is_right", [False, True])
def test_a_custom_collective_has_its_own_check(capsys, inplace, is_right):
    with program(Scan(3, 1, inplace), 2) as prog:
        for rank in range(3):
            total = chunk(rank, IN, 0).copy(rank, OUT, 0)
            if rank:
                total.reduce(chunk(rank - 1, OUT if is_right else IN, 0))
        assert Check() is is_right
    assert capsys.readouterr().out == ""
    if is_right:
        assert f'coll="custom" inplace="{inplace:d}"' in prog.generate_xml()
    else:
        with pytest.raises(plait.VerificationError, match=r"fails Scan\.check"):
            prog.generate_xml()


def test_a_custom_collective_is_held_to_the_contract_of_its_name():
    class Named(Scan):
        name = "reduce"

        def check(self, prog):
            return True

    with program(Named(3, 1, False)) as prog:
        total = chunk(2, IN, 0).copy(2, OUT, 0).reduce(chunk(0, IN, 0))
        assert not Check()
        total.reduce(chunk(1, IN, 0))
    assert 'coll="reduce"' in right_xml(prog, root=2)


def test_send_and_receive():
    with program(SendRecv(2, 1, False)):
        chunk(0, IN, 0).copy(1, OUT, 0)
        assert not Check()
        chunk(1, IN, 0).copy(0, OUT, 0)
        assert Check()


MISTAKES = [
    (lambda: chunk(3, IN, 0), "rank 3 is not among ranks 0 to 2"),
    (lambda: chunk(0, IN, 1, 2), "chunk 2 of rank 0's Buffer.input does not exist"),
    (lambda: chunk(0, IN, -1), "no chunks at index -1"),
    (lambda: chunk(0, IN, 2 / 2), "index must be a whole number, not 1.0"),
    (lambda: chunk(0, "typo", 0), "scratch buffer 'typo' is read before anything is written"),
    (lambda: chunk(0, IN, 0).copy(2, OUT, 0), "no link from rank 0 to rank 2"),
    (lambda: chunk(0, IN, 0).copy(1, OUT, 0, ch=-2), "a number from 0"),
    (lambda: chunk(0, IN, 0).copy(1, OUT, 0).reduce(chunk(0, IN, 0, 2)), "2 chunks into 1"),
    (lambda: chunk(0, IN, 0).reduce(chunk(1, OUT, 0)), "reduce got None"),
    (lambda: chunk(0, IN, 0, 2).split(3), "cannot split 2 chunks into 3"),
    (lambda: chunk(0, IN, 0).group(chunk(1, IN, 1)), "in two buffers"),
    (lambda: chunk(0, IN, 0, 2).copy(0, "a").copy(0, "a", 1), "partly overlap"),
    (lambda: chunk(0, IN, 0).reduce(chunk(1, IN, 0)), "overwrites input[0]"),
    (lambda: chunk(0, IN, 0).copy(1, OUT, 0).reduce(chunk(1, IN, 1)), "input[0] with data from"),
    (lambda: chunk(1, IN, 0).copy(0, OUT, 0), "without the contribution of ranks 0, 2"),
    (lambda: [chunk(1, IN, 0).copy(r, "a", sendtb=4) for r in (0, 2)], "to both rank 0 and rank 2"),
    (lambda: [chunk(1, IN, 0).copy(0, "a", sendtb=4, ch=c) for c in (0, 1)], "both channel 0 and"),
    (lambda: [chunk(1, IN, 0).copy(0, "a", sendtb=t, ch=0) for t in (0, 1)], "messages may swap"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_a_mistake_names_its_line(mistake, message):
    with (
        pytest.raises(plait.VerificationError, match=re.escape(message)) as caught,
        program(AllReduce(3, 2, False), 2, line, threadblock_policy="manual"),
    ):
        mistake()
        XML()
    assert str(caught.value).startswith(f"{__file__}:{mistake.__code__.co_firstlineno}: ")


def test_one_program_at_a_time():
    with pytest.raises(RuntimeError, match="within `with MSCCLProgram"):
        Check()
    with program(AllReduce(2, 1, True)), pytest.raises(RuntimeError, match="cannot begin within"):
        program(AllReduce(2, 1, True)).__enter__()
    with pytest.raises(plait.VerificationError, match=r"has 3 ranks, but .* has 2"):
        MSCCLProgram("mine", line(2), AllReduce(3, 1, True), 1)
    with pytest.raises(plait.VerificationError, match="the limits are 4,096 ranks"):
        program(AllReduce(2, 10**9, True))
