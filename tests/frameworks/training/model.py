"""A small model, and the run in one process that every parallel run must reproduce."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

STEPS, BATCH, WIDTH = 4, 12, 8


def make_model():
    """In float64, so that a wrong scale or a lost gradient cannot hide in rounding."""
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, 20), nn.Tanh(), nn.Linear(20, WIDTH)) for _ in range(4)
    ]
    return nn.Sequential(*blocks).double()


def batch(step, rank=0, size=1):
    generator = torch.Generator().manual_seed(step)
    x, y = torch.randn(2, BATCH, WIDTH, generator=generator, dtype=torch.float64)
    return x.chunk(size)[rank], y.chunk(size)[rank]


def make_optimizer(parameters, **options):
    """Not Adam, which is blind to the scale of gradients."""
    return torch.optim.SGD(parameters, **{"lr": 0.1, "momentum": 0.9} | options)


def train(model, rank=0, size=1, optimizer=None, steps=range(STEPS), data=batch):
    optimizer = optimizer or make_optimizer(model.parameters())
    for step in steps:
        x, y = data(step, rank, size)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y.to(next(model.parameters()).dtype)).backward()
        optimizer.step()
    return model


def weights(model):
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def assert_trained(model, reference=None, tolerance=1e-10):
    reference = train(make_model()) if reference is None else reference
    torch.testing.assert_close(
        weights(model), weights(reference), atol=tolerance, rtol=0, check_dtype=False
    )
