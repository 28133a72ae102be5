"""Step tables, and how they reach the device."""

from itertools import product

import numpy as np
import pytest

import plait
from plait.compiler.passes.batching import share_rows
from plait.gpu import layout, table
from plait.gpu.executor.tables import TableStore
from plait.gpu.interpreter import Interpreter


def test_a_fraction_divides_any_slice_exactly():
    most = max(layout.SLICE_BYTES.values()) // layout.ROW_ACCESS_BYTES
    for accesses, shares in product(range(most), range(1, max(layout.ROWS.values()) + 1)):
        assert accesses * -(-table.WHOLE // shares) // table.WHOLE == accesses // shares


def test_the_largest_job_fits_the_fields():
    assert layout.memory_bytes(layout.MAX_RANKS) // layout.LINE < 1 << table.NUMBER.bits
    assert layout.memory_bytes(layout.MAX_RANKS) < 1 << 31  # Kernels add offsets in 32 bits.
    with pytest.raises(ValueError, match="does not fit"):
        table.PEER.of(layout.MAX_RANKS)


def test_rows_go_where_the_work_is():
    assert share_rows([2] * 7, 16) == [3, 3, 2, 2, 2, 2, 2]
    assert share_rows([8, 2], 16) == [13, 3]


def groups(collective, ranks, **options):
    """How many batches each decode group of rank 1 has."""
    chosen = plait.gpu.explain(collective, ranks, 64 << 20, **options).candidate
    plan = chosen.plan(1)
    (batches,) = table.batches_of(plan, chosen.batches[1])
    return [len(group) for group in table.decode_groups(plan, batches)]


def test_a_decode_group_has_the_batches_that_can_be_looked_up_together():
    assert groups("all_reduce", 8, algorithm="two_shot") == [3]
    assert groups("all_reduce", 16, algorithm="two_shot") == [1, 1, 1]  # The sum has 32 operands.
    assert groups("all_reduce", 8, algorithm="two_shot", precision="fp8") == [1, 1, 1]
    assert groups("all_gather", 5, algorithm="ring") == [1] * 5  # They use the same connections.


class Capturing(Interpreter):
    captures = False

    def is_capturing(self):
        return self.captures


def words(count, value):
    return table.StepTable(np.full((1, 1, count), value, np.uint64), 1)


def contents(store, address):
    return set(store.pending[address][1].numpy().view(np.uint64).tolist())


def test_a_captured_upload_is_made_again_outside_the_graph():
    store = TableStore(device := Capturing())
    device.captures = True
    store.upload(address := store.add(words(5, 7)))
    assert contents(store, address) == {7}
    device.captures = False
    store.upload(address)
    assert not store.pending


def test_tables_stay_where_they_are_and_leave_room_for_a_capture():
    store = TableStore(device := Capturing())
    addresses = [store.add(words(40_000, value)) for value in range(9)]
    device.captures = True
    addresses.append(store.add(words(60_000, 9)))
    for address in addresses:
        store.upload(address)
    assert [contents(store, address) for address in addresses] == [{k} for k in range(10)]
    with pytest.raises(plait.PlaitError, match="once before the capture"):
        store.add(words(200_000, 0))
