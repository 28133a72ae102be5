"""Processes reach each other's memory on the device, before any collective depends on it."""

import multiprocessing

import numpy as np
import torch
import triton
import triton.language as tl

from plait.gpu import layout
from tests.multiprocess.gpu import ranks
from tests.multiprocess.gpu.ranks import array, tensor


@triton.jit
def store(address, value):
    tl.store(address.to(tl.pointer_type(tl.int64)), value)


def own_device():
    if ranks.ON_GPU:
        from plait.gpu.hardware import Gpu

        return Gpu(torch.cuda.current_device())
    from plait.gpu.interpreter import Interpreter

    return Interpreter()


def write_to_the_peer(comm, pipes):
    device, nbytes = own_device(), layout.memory_bytes(2)
    neighbour = tensor(np.zeros(1 << 20, np.uint8))  # So that the buffer may not start its segment.
    memory, pipe = device.allocate(nbytes), pipes[comm.rank]
    pipe.send(memory.offer())
    address, launch = memory.accept(pipe.recv()), device.load(store)
    for offset in 0, nbytes - 8:
        launch(1, 1, address + offset, offset + comm.rank + 1)
    assert not array(neighbour).any()  # It also waits for the kernels.
    comm.barrier()
    words = array(memory.own).view(np.int64)
    assert (words[0], words[-1]) == (2 - comm.rank, nbytes - 6 - comm.rank)
    assert not words[1:-1].any()
    comm.barrier()
    memory.close()


def test_peers_write_to_each_others_memory():
    pipes = multiprocessing.Pipe()
    with pipes[0], pipes[1]:
        ranks.run(2, write_to_the_peer, pipes)
