"""Small models, and their results when they are resident."""

import copy

import torch
from torch import nn

WIDTH = 64
LAYER = (WIDTH * WIDTH + WIDTH) * 4  # the bytes of one of a Chain's layers


class Chain(nn.Module):
    """Equal layers, which run in the order that a call asks for."""

    def __init__(self, depth=12):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))

    def forward(self, x, order=None):
        for step in range(len(self.layers)) if order is None else order:
            x = step(x) if callable(step) else x + self.layers[step](x).tanh()
        return x


def rows(where):
    return torch.randn(3, WIDTH).to(where)


def resident(model, where):
    """A twin that is wholly on the device, and runs without gradients as an offloaded model does."""
    twin = copy.deepcopy(model).to(where)
    twin.forward = torch.no_grad()(twin.forward)
    return twin


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def uploads(device, work):
    """The bytes that `work()` uploads, as the runtime counts them."""
    device.rt.synchronize().wait()
    before = device.rt.stats().bytes_to_device
    work()
    device.rt.synchronize().wait()
    return device.rt.stats().bytes_to_device - before
