"""Torch modules as users write them."""

import math

import torch
from torch import nn


class Small(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.register_buffer("offset", torch.tensor(0.5))
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.frozen = nn.Parameter(torch.rand(16) + 1, requires_grad=False)
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 16), nn.LayerNorm(16))

    def forward(self, observations):
        return (self.layers(observations - self.offset) * self.frozen * self.gain).tanh()


def with_batch_norm(shape):
    return nn.Sequential(nn.Linear(*shape, 4), nn.BatchNorm1d(4))


def misfit(shape):
    return nn.Linear(99, 4)


def unflattened(shape):
    return nn.Conv2d(shape[0], 4, 3)


class TwoLayers(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Linear(*shape, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())


class Normed(nn.Sequential):
    def __init__(self, shape, width=64, activation="Tanh"):
        super().__init__(nn.Flatten())
        for before in (math.prod(shape), width):
            self.extend([nn.Linear(before, width), nn.LayerNorm(width), getattr(nn, activation)()])


class Residual(nn.Module):
    """Gates, a learnt temperature, reductions, and changes in place."""

    def __init__(self, shape, width=13):
        super().__init__()
        self.first, self.gate = nn.Linear(math.prod(shape), width), nn.Linear(width, 2 * width)
        self.temperature, self.norm = nn.Parameter(torch.tensor(0.3)), nn.RMSNorm(width)

    def forward(self, observations):
        hidden = nn.functional.silu(self.first(observations.flatten(1)), inplace=True)
        value, gate = self.gate(self.norm(hidden)).chunk(2, dim=1)
        hidden = hidden + nn.functional.gelu(value) * gate.sigmoid() * self.temperature.exp()
        result = hidden.new_zeros(len(hidden), hidden.shape[1] + 2)
        result[:, 2:] = nn.functional.elu(hidden).softmax(dim=1) + hidden
        result[:, 0] += hidden.std(dim=1) + nn.functional.softplus(hidden).mean(dim=1)
        return result


class Convolving(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Conv2d(shape[0], 6, 3, padding=1), nn.GroupNorm(2, 6), nn.SiLU())
        self.extend([nn.MaxPool2d(2), nn.Conv2d(6, 3, 1), nn.ReLU(inplace=True), nn.Flatten()])


class Attending(nn.Module):
    """Each number of the observation is a token, with an embedding of its sign."""

    def __init__(self, shape, width=6, dropout=0.0):
        super().__init__()
        self.signs, self.values = nn.Embedding(2, width), nn.Linear(3, width)
        self.places = nn.Parameter(torch.randn(*shape, width))
        self.layer = nn.TransformerEncoderLayer(width, 2, 11, dropout, "gelu", batch_first=True)

    def forward(self, observations):
        signs = (observations > 0).long()
        numbers = torch.cat([observations[..., None], nn.functional.one_hot(signs, 2)], dim=2)
        return self.layer(self.signs(signs) + self.values(numbers) + self.places).mean(dim=1)


class Recurring(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.lstm = nn.LSTM(1, 5, batch_first=True)

    def forward(self, observations):
        return self.lstm(observations[..., None])[0][:, -1]


class Branching(Normed):
    def forward(self, observations):
        return super().forward(observations / 9 if observations.max() > 9 else observations)


class Masking(Normed):
    def forward(self, observations):
        return super().forward(observations + observations[observations > 9].sum())


class Noisy(Normed):
    def forward(self, observations):
        return super().forward(observations + torch.randn_like(observations))


class Counting(Normed):
    calls = 0

    def forward(self, observations):
        self.calls += 1
        return super().forward(observations) + self.calls


class Averaging(Normed):
    def __init__(self, shape):
        super().__init__(shape)
        self.register_buffer("mean", torch.zeros(shape))

    def forward(self, observations):
        self.mean.lerp_(observations.mean(dim=0), 0.1)
        return super().forward(observations - self.mean)


class OfThree(nn.Sequential):
    """Reads the first three numbers, whatever the shape."""

    def __init__(self, shape):
        super().__init__(nn.Linear(3, 8), nn.Tanh())

    def forward(self, observations):
        return super().forward(observations[:, :3])


class SeesHand(Normed):
    observes = ("hand",)


class SeesCamera(Convolving):
    observes = ("camera",)


class Judge(Normed):
    def __init__(self, shape, judge_width=9):
        super().__init__(shape, judge_width)
