"""Users' modules that the C kernel can compute, and some that only look so."""

import math

import torch
from torch import nn
from torch.nn import functional


class Plain(nn.Module):
    def __init__(self, shape, width=13):
        super().__init__()
        self.first, self.second = nn.Linear(math.prod(shape), width), nn.Linear(width, width)

    def forward(self, observations):
        return self.second(self.first(observations.flatten(1)).tanh()).relu_()


class Residual(Plain):
    """Norms before layers, a sum, a skip to the heads, and a value that two layers read."""

    def __init__(self, shape, width=37):
        super().__init__(shape, width)
        self.norm, self.bare = nn.LayerNorm(width, eps=0.1), nn.Linear(width, width, bias=False)
        self.drop = nn.Dropout(0)

    def forward(self, observations):
        seen = observations.flatten(1)
        hidden = self.first(seen)
        hidden = hidden + self.second(self.drop(functional.gelu(self.norm(hidden))))
        more = functional.silu(self.bare(hidden), inplace=True)
        more += functional.layer_norm(functional.elu(hidden), hidden.shape[1:])
        return torch.cat([more[:, 3:].flip(1), seen[:, :2], more[:, :5]], dim=1)


class Tokens(nn.Module):
    """One layer for each number of the observation, which is scaled first."""

    def __init__(self, shape):
        super().__init__()
        self.each = nn.Linear(1, 5)

    def forward(self, observations):
        return functional.leaky_relu(self.each((observations / 4)[:, :, None]), 0.3).flatten(1)


class Convolving(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Conv2d(shape[0], 13, (3, 2), stride=2, padding=1), nn.SiLU())
        self.extend([nn.Conv2d(13, 14, 2, padding="same", dilation=2), nn.Tanh(), nn.Flatten()])


class Gated(Plain):
    def forward(self, observations):
        return super().forward(observations).sigmoid()


class Branching(Plain):
    def forward(self, observations):
        return super().forward(observations / 9 if observations[0, 0] > 9 else observations)


class MixesSamples(Plain):
    def forward(self, observations):
        return super().forward(observations.roll(1, 0))


class Rounds(Plain):
    def forward(self, observations):
        return super().forward(observations.to(torch.bfloat16).float())


class Frozen(Plain):
    def __init__(self, shape):
        super().__init__(shape)
        self.first.requires_grad_(False)


class Transposes(Plain):
    def forward(self, observations):
        return functional.linear(self.first(observations), self.second.weight.T)


class Leans(Plain):
    def forward(self, observations):
        return functional.elu(self.first(observations), 0.5)


class StopsTheGradient(Plain):
    def forward(self, observations):
        with torch.no_grad():
            hidden = self.first(observations)
        return self.second(hidden)


class _Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.view_as(values)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class ReversesTheGradient(Plain):
    def forward(self, observations):
        return self.second(_Reversal.apply(self.first(observations)))
