"""Random arrays between guard bytes, and what a call must make of them.

The results come from the collective's contract and PyTorch's arithmetic, or with a precision from
the codecs' reference in NumPy. No schedule or kernel has a part in them.
"""

from functools import reduce

import numpy as np
import torch

from tests.unit.kernels.quantized_reference import quantized

GUARD_BYTES = 256

_OPERATORS = {"sum": torch.add, "avg": torch.add, "max": torch.maximum, "bxor": torch.bitwise_xor}

# Eight whole numbers up to these have a sum that the type holds exactly.
_EXACT = {torch.float32: 1 << 20, torch.bfloat16: 31, torch.float16: 255, torch.float64: 1 << 49}


class Draw:
    """Random tensors on a device."""

    def __init__(self, device, seed):
        self._options = {"device": device, "generator": torch.Generator(device).manual_seed(seed)}

    def integers(self, low, high, count, dtype=torch.int64):
        return torch.randint(low, high + 1, (count,), dtype=dtype, **self._options)

    def bytes(self, count):
        return self.integers(0, 255, count, torch.uint8)

    def normal(self, count, dtype):
        return torch.randn(count, dtype=dtype, **self._options)

    def summable(self, count, dtype):
        """Floats whose sums have the same bits in any order."""
        return self.integers(-_EXACT[dtype], _EXACT[dtype], count, dtype)


def as_bytes(tensor):
    if not tensor.numel():  # Its stride may be anything, which `view` refuses.
        return tensor.new_empty(0, dtype=torch.uint8)
    return tensor.flatten().view(torch.uint8)


def as_type(data, dtype):
    return data.view(dtype) if len(data) else data.new_empty(0, dtype=dtype)


class Guarded:
    """An array that holds `before`, and must hold `after` once the call has run.

    The guards are random, so that bytes which are copied from a peer's guard show too.
    """

    def __init__(self, draw, name, before, after, skew=0):
        self._name, self._before, self._start = name, as_bytes(before), GUARD_BYTES + skew
        guards = draw.bytes(self._start + GUARD_BYTES)
        front, back = guards[: self._start], guards[self._start :]
        self._buffer = torch.cat([front, self._before, back])
        self._wanted = torch.cat([front, as_bytes(after), back])
        self.data = self._buffer[self._start : -GUARD_BYTES]
        self.address = self._buffer.data_ptr() + self._start

    def reset(self):
        self.data.copy_(self._before)

    def faults(self):
        if torch.equal(self._buffer, self._wanted):
            return []
        wrong = (self._buffer != self._wanted).to(torch.uint8)
        first = int(wrong.argmax())
        at = first - self._start
        found, wanted = (
            bytes(each[first : first + 8].tolist()).hex() for each in (self._buffer, self._wanted)
        )
        place = self._name if 0 <= at < len(self.data) else f"the guard of {self._name}"
        counts = f"{int(wrong.count_nonzero())} wrong bytes, from byte {at} of {len(self.data)}"
        return [f"{place} has {counts}: {found} for {wanted}"]


class Arrays:
    """All ranks' inputs and poisoned outputs for a case.

    Unless the call adds `in_rank_order` and rounds once, floats are such that no order shows.
    """

    def __init__(self, draw, case, in_rank_order=False):
        self._draw, self._case, self._dtype = draw, case, getattr(torch, case.dtype)
        contract, ranks = case.contract, range(case.ranks)
        self._terms = {}  # For each block, what each rank that starts with it has.
        self._shared = {}
        inputs = [self._input(rank, contract.input_blocks(rank), in_rank_order) for rank in ranks]
        self.sources, self.targets, self.guarded = [], [], []
        for rank, x in enumerate(inputs):
            results = [self._result(rank, block) for block in contract.output_blocks(rank)]
            self._place(rank, x, torch.cat(results) if results else x[:0])
        del self._terms, self._shared

    def faults(self):
        return [fault for own in self.guarded for each in own for fault in each.faults()]

    def reset(self):
        for own in self.guarded:
            for each in own:
                each.reset()

    def _input(self, rank, blocks, in_rank_order):
        case, dtype = self._case, self._dtype
        lengths = [case.block_bytes(block) // case.itemsize for block in blocks]
        if not (case.precision or (case.reduces and dtype.is_floating_point)):
            x = as_type(self._draw.bytes(sum(lengths) * case.itemsize), dtype)
        elif case.precision or in_rank_order or case.op == "max":
            x = self._draw.normal(sum(lengths), dtype)
        else:
            x = self._draw.summable(sum(lengths), dtype)
        for block, piece in zip(blocks, x.split(lengths) if lengths else (), strict=True):
            self._terms.setdefault(block, {})[rank] = piece
        return as_bytes(x)

    def _result(self, rank, block):
        terms = self._terms[block]
        if self._case.precision and self._case.collective in ("reduce_scatter", "all_to_all"):
            return as_bytes(self._lossy(terms, rank).to(self._dtype))
        if block not in self._shared:
            self._shared[block] = as_bytes(self._shared_result(terms).to(self._dtype))
        return self._shared[block]

    def _shared_result(self, terms):
        case = self._case
        if not case.precision:
            return self._fold(list(terms.values()))
        if case.collective == "all_gather":
            return self._lossy(terms, None)
        # In `two_shot` a rank adds a share of whole lines, and everyone gets that sum quantized.
        share = -(-case.longest // (128 * case.ranks)) * 128 // case.itemsize
        sums = [
            self._lossy({peer: x[rank * share :][:share] for peer, x in terms.items()}, rank)
            for rank in terms
        ]
        return self._quantized(torch.cat(sums))

    def _lossy(self, terms, owner):
        """What does not leave its owner stays exact."""
        return self._fold([x if rank == owner else self._quantized(x) for rank, x in terms.items()])

    def _quantized(self, x):
        values = quantized(
            x.float().cpu().numpy(), np.dtype(self._case.dtype), self._case.precision
        )
        return torch.from_numpy(values).to(x.device)

    def _fold(self, terms):
        if not self._case.reduces:
            return terms[0]
        wide = [x.float() if x.dtype in (torch.float16, torch.bfloat16) else x for x in terms]
        total = reduce(_OPERATORS[self._case.op], wide)
        # By a tensor, since on a GPU PyTorch would multiply by a number's reciprocal.
        return total / torch.full_like(total, len(terms)) if self._case.op == "avg" else total

    def _place(self, rank, x, result):
        case, contract = self._case, self._case.contract

        def guard(name, before, after, elements):
            skew = elements * case.itemsize if case.misaligned else 0
            return Guarded(self._draw, f"rank {rank}'s {name}", before, after, skew)

        if not (overlay := case.in_place and contract.overlay(rank)):
            # No two arrays are misaligned alike, and among them some are not at all.
            own = [guard("input", x, x, rank + 1), guard("output", ~result, result, 3 * rank)]
            offsets = 0, 0
        else:
            sides = contract.input_blocks(rank), contract.output_blocks(rank)
            # At least one side is a single block, which starts where that lies in the other.
            offsets = [sum(map(case.block_bytes, sides[k][: overlay[k]])) for k in (1, 0)]
            before = ~result if len(result) > len(x) else x.clone()
            before[offsets[0] :][: len(x)] = x
            after = before.clone()
            after[offsets[1] :][: len(result)] = result
            own = [guard("array", before, after, rank + 1)]
        self.guarded.append(own)
        self.sources.append(own[0].address + offsets[0])
        self.targets.append(own[-1].address + offsets[1])
