"""Two kinds of model that neither timm nor torchvision has, written as their users write them."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

NORM_GROUPS = 32
HEAD_WIDTH = 64
NOISE_LEVELS = 1000
BOX_SIDES = 4


class TimedBlock(nn.Module):
    """A residual block that is told the noise level."""

    def __init__(self, channels: int, width: int, embedding: int, attends: bool) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(NORM_GROUPS, taken), nn.SiLU(), nn.Conv2d(taken, width, 3, padding=1))
            for taken in (channels, width)
        )
        self.shift = nn.Linear(embedding, width)
        self.shortcut = nn.Identity() if channels == width else nn.Conv2d(channels, width, 1)
        self.attention = PixelAttention(width) if attends else nn.Identity()

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        hidden = self.first(x) + self.shift(F.silu(level))[:, :, None, None]
        return self.attention(self.shortcut(x) + self.second(hidden))


class PixelAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(NORM_GROUPS, width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        query, key, value = self.qkv(tokens).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return x + self.out(mixed).transpose(1, 2).reshape(x.shape)


class DiffusionUNet(nn.Module):
    """Predicts the noise in an image. The two coarsest stages have attention."""

    def __init__(self, widths: tuple[int, ...] = (128, 256, 256, 512), depth: int = 2) -> None:
        super().__init__()
        channels, embedding, last = widths[0], 4 * widths[0], len(widths) - 1
        self.register_buffer("frequencies", torch.exp(torch.linspace(0, -math.log(10_000), channels // 2)))
        self.embed = nn.Sequential(nn.Linear(channels, embedding), nn.SiLU(), nn.Linear(embedding, embedding))
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.down, self.up, skips = nn.ModuleList(), nn.ModuleList(), [channels]
        for stage, width in enumerate(widths):
            for _ in range(depth):
                self.down.append(TimedBlock(channels, width, embedding, stage >= last - 1))
                skips.append(channels := width)
            if stage < last:
                self.down.append(nn.Conv2d(width, width, 3, stride=2, padding=1))
                skips.append(width)
        self.middle = nn.ModuleList(TimedBlock(channels, channels, embedding, attends) for attends in (True, False))
        for stage, width in reversed(list(enumerate(widths))):
            for _ in range(depth + 1):
                self.up.append(TimedBlock(channels + skips.pop(), width, embedding, stage >= last - 1))
                channels = width
            if stage:
                self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)))
        self.head = nn.Sequential(nn.GroupNorm(NORM_GROUPS, channels), nn.SiLU(), nn.Conv2d(channels, 3, 3, padding=1))

    def forward(self, x: Tensor, levels: Tensor) -> Tensor:
        angles = levels[:, None] * self.frequencies
        level = self.embed(torch.cat([angles.sin(), angles.cos()], 1))
        skips = [x := self.stem(x)]
        for layer in self.down:
            skips.append(x := layer(x, level) if isinstance(layer, TimedBlock) else layer(x))
        for layer in self.middle:
            x = layer(x, level)
        for layer in self.up:
            x = layer(torch.cat([x, skips.pop()], 1), level) if isinstance(layer, TimedBlock) else layer(x)
        return self.head(x)


def conv_unit(channels: int, width: int, size: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(channels, width, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width), nn.SiLU(inplace=True))


class PartialStage(nn.Module):
    """Half of the channels pass through a chain of blocks, and the result of each link is kept."""

    def __init__(self, channels: int, width: int, depth: int, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = width // 2, residual
        self.enter, self.leave = conv_unit(channels, width), conv_unit((2 + depth) * half, width)
        self.chain = nn.ModuleList(
            nn.Sequential(conv_unit(half, half, 3), conv_unit(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.chain:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class PoolPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter, self.leave = conv_unit(width, width // 2), conv_unit(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(F.max_pool2d(parts[-1], 5, 1, 2))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """In YOLO's style: a box and class scores for each cell at strides 8, 16 and 32, as (batch, 4 + classes, cells)."""

    def __init__(self, width: int = 32, depths: tuple[int, ...] = (1, 2, 2, 1), classes: int = 80) -> None:
        super().__init__()
        widths = [width << stage for stage in range(5)]
        self.stem = conv_unit(3, width, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(conv_unit(narrow, wide, 3, 2), PartialStage(wide, wide, depth, residual=True))
            for (narrow, wide), depth in zip(pairwise(widths), depths, strict=True)
        )
        self.stages[-1].append(PoolPyramid(widths[-1]))
        pairs = list(pairwise(widths[2:]))
        self.top_down = nn.ModuleList(PartialStage(fine + coarse, fine, 1) for fine, coarse in pairs)
        self.shrink = nn.ModuleList(conv_unit(fine, fine, 3, 2) for fine, _ in pairs)
        self.bottom_up = nn.ModuleList(PartialStage(fine + coarse, coarse, 1) for fine, coarse in pairs)
        self.boxes, self.scores = (
            nn.ModuleList(
                nn.Sequential(conv_unit(taken, inner, 3), conv_unit(inner, inner, 3), nn.Conv2d(inner, count, 1))
                for taken in widths[2:]
            )
            for inner, count in ((widths[1], BOX_SIDES), (widths[2], classes))
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        maps = [x := stage(x) for stage in self.stages][1:]
        for at in (1, 0):
            maps[at] = self.top_down[at](torch.cat([F.interpolate(maps[at + 1], scale_factor=2.0), maps[at]], 1))
        for at in (0, 1):
            maps[at + 1] = self.bottom_up[at](torch.cat([self.shrink[at](maps[at]), maps[at + 1]], 1))
        heads = zip(self.boxes, self.scores, maps, strict=True)
        return torch.cat([torch.cat([box(x), score(x)], 1).flatten(2) for box, score, x in heads], 2)
