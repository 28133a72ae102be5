"""Arrays of other libraries."""

import array
import gc
import weakref

import numpy as np
import pytest

from tests.support import job


class OnlyDLPack:
    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


def buffers_and_capsules(comm):
    numbers = array.array("i", [comm.rank, 5])
    assert comm.all_reduce(numbers) is numbers and numbers.tolist() == [1, 10]
    assert comm.all_gather(numbers) == array.array("i", [1, 10, 1, 10])
    for kind in (bytes, bytearray, memoryview):
        joined = comm.all_gather(kind(b"ab"[comm.rank :]), counts="auto")
        assert (type(joined), bytes(joined)) == (kind, b"abb")

    for wrap in (OnlyDLPack, OldDLPack):
        table = np.ones((4, 2), np.float32)
        comm.all_reduce(wrap(table[:, 1]))
        assert table.tolist() == [[1, 2]] * 4
        assert comm.all_gather(wrap(table)).shape == (8, 2)
    table.flags.writeable = False
    with pytest.raises(TypeError, match="out="):
        comm.all_reduce(OnlyDLPack(table))


def test_the_buffer_protocol_and_dlpack():
    job.run(2, buffers_and_capsules)


def tensors(comm):
    import torch

    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 "
    names += "float64 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz"
    for dtype in (getattr(torch, name) for name in names.split()):
        x = torch.tensor([0, 1, 2 + comm.rank]).to(dtype)
        assert comm.all_reduce(x) is x
        assert x.tolist() == torch.tensor([0, 2, 5]).to(dtype).tolist(), dtype
        joined = comm.all_gather(x)
        assert (type(joined), joined.dtype, joined.shape) == (torch.Tensor, dtype, (6,))

    logical = torch.arange(12.0).reshape(3, 4)
    x = logical.T.contiguous().T if comm.rank else logical.numpy().copy()
    assert comm.all_reduce(x).tolist() == (2 * logical).tolist()
    weight = torch.nn.Parameter(torch.full((2,), float(comm.rank)))
    assert comm.broadcast(weight, 1).tolist() == [1, 1]
    assert comm.all_reduce(torch.tensor(2.0)).item() == 4
    assert comm.all_reduce(torch.empty(0)).shape == (0,)
    assert comm.empty(3, torch.bfloat16).dtype.name == "bfloat16"

    x = torch.ones(4, dtype=torch.float8_e8m0fnu) if comm.rank else comm.empty(4, "float8_e8m0fnu")
    assert float(comm.broadcast(x, 1)[0]) == 1

    # One rank's tensor has a lazy sign, and the other's is plain.
    negative = torch._neg_view
    for count in (1, 100_000):
        z = torch.complex(torch.arange(count) + 1.0, torch.arange(count) + 2.0)
        for view in (torch.conj, negative, lambda t: negative(t.conj()), lambda t: t.conj().imag):
            expected = view(z).resolve_conj().resolve_neg().clone()
            x = view(z.clone()) if comm.rank else expected.clone()
            assert torch.equal(comm.all_reduce(x), 2 * expected)

    for bad in (torch.ones(2, device="meta"), torch.ones(2).to_sparse()):
        with pytest.raises(TypeError, match=r"not a dense array|on the device 'meta'"):
            comm.all_reduce(bad)
    with pytest.raises(ValueError, match="share memory"):
        comm.all_reduce(torch.ones(1).expand(4))


def test_pytorch_tensors():
    pytest.importorskip("torch")
    job.run(2, tensors, preload=("torch",))


def classes_that_come_and_go(comm):
    for module in ["program", "jax"] * 10:  # A new class often gets the address of the last.
        kind = type("Bytes", (bytearray,), {"__module__": module})
        x = kind([1])
        if module == "jax":
            with pytest.raises(TypeError, match="read-only"):
                comm.all_reduce(x)
        else:
            assert comm.all_reduce(x) is x
        reference = weakref.ref(kind)
        del kind, x
        gc.collect()
        assert reference() is None


def test_an_arrays_class_is_neither_kept_nor_mistaken_for_a_later_one():
    job.run(1, classes_that_come_and_go)
