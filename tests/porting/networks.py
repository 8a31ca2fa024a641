"""Ordinary PyTorch programs. The tests run this file as it stands, and again with the import changed."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, weight_norm


class Program:
    """A model, its optimizer and its loss. `batch` gives the shape of each input, or (classes, shape) for labels."""

    batch = ()
    clip = None

    def loss(self, inputs, targets):
        outputs = self.model(inputs)
        return self.criterion(outputs, targets), outputs

    def step(self, *batch):
        self.optimizer.zero_grad()
        loss, outputs = self.loss(*batch)
        loss.backward()
        if self.clip:
            clip_grad_norm_(self.model.parameters(), self.clip)
        self.optimizer.step()
        return loss.detach(), outputs.detach()


class BasicBlock(nn.Module):
    def __init__(self, inplanes, planes, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inplanes, planes, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(planes)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(planes, planes, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        self.downsample = None
        if stride != 1:
            self.downsample = nn.Sequential(nn.Conv2d(inplanes, planes, 1, stride, bias=False), nn.BatchNorm2d(planes))

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class ResNet(Program):
    batch = ((4, 3, 24, 24), (5, (4,)))

    def __init__(self):
        stem = [nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        head = [nn.AdaptiveAvgPool2d((1, 1)), nn.Flatten(), nn.Linear(16, 5)]
        self.model = nn.Sequential(*stem, BasicBlock(8, 8, 1), BasicBlock(8, 16, 2), *head)
        for module in self.model.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        self.criterion = nn.CrossEntropyLoss()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02, momentum=0.9, weight_decay=1e-4)


def conv_bn_relu6(inputs, outputs, size, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion=3):
        super().__init__()
        hidden = inputs * expansion
        self.skip = stride == 1 and inputs == outputs
        self.conv = nn.Sequential(
            conv_bn_relu6(inputs, hidden, 1),
            conv_bn_relu6(hidden, hidden, 3, stride, groups=hidden),
            nn.Conv2d(hidden, outputs, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, x):
        return x + self.conv(x) if self.skip else self.conv(x)


class PooledClassifier(nn.Module):
    def __init__(self, features, head):
        super().__init__()
        self.features, self.head = nn.Sequential(*features), head

    def forward(self, x):
        return self.head(self.features(x).mean([-2, -1]))


class MobileNetV2(Program):
    batch = ((4, 3, 12, 12), (5, (4,)))

    def __init__(self):
        blocks = [InvertedResidual(8, 8, 2), InvertedResidual(8, 8, 1)]
        self.model = PooledClassifier([conv_bn_relu6(3, 8, 3, 2), *blocks, conv_bn_relu6(8, 16, 1)], nn.Linear(16, 5))
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
        self.optimizer = torch.optim.RMSprop(self.model.parameters(), lr=0.005, alpha=0.9, eps=0.0316, momentum=0.9)


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x):
        x = F.layer_norm(x.permute(0, 2, 3, 1), self.normalized_shape, self.weight, self.bias, self.eps)
        return x.permute(0, 3, 1, 2).contiguous()


class ConvNeXtBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.dwconv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.gamma = nn.Parameter(0.5 * torch.ones(width))

    def forward(self, x):
        y = self.gamma * self.mlp(self.norm(self.dwconv(x).permute(0, 2, 3, 1)))
        return x + y.permute(0, 3, 1, 2)


class ConvNeXt(Program):
    batch = ((4, 3, 24, 24), (5, (4,)))
    clip = 1.0

    def __init__(self):
        first = [nn.Conv2d(3, 8, 4, 4), LayerNorm2d(8), ConvNeXtBlock(8)]
        second = [LayerNorm2d(8), nn.Conv2d(8, 16, 2, 2), ConvNeXtBlock(16)]
        self.model = PooledClassifier([*first, *second], nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 5)))
        self.model.apply(lambda module: isinstance(module, nn.Linear) and nn.init.trunc_normal_(module.weight, std=0.2))
        self.criterion = nn.CrossEntropyLoss()
        groups = [
            {"params": [p for p in self.model.parameters() if p.ndim > 1]},
            {"params": [p for p in self.model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=2e-3, eps=1e-4, weight_decay=0.05)


class UNet(nn.Module):
    def __init__(self, rank, norm, classes):
        super().__init__()
        conv, transposed = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")

        def block(inputs, outputs):
            return nn.Sequential(
                conv(inputs, outputs, 3, padding=1, bias=False), norm(outputs), nn.LeakyReLU(0.1, True)
            )

        self.down = nn.ModuleList([block(1, 4), block(4, 8), block(8, 8)])
        self.pool = getattr(nn, f"MaxPool{rank}d")(2)
        linear = nn.Upsample(scale_factor=2, mode="bilinear" if rank == 2 else "trilinear", align_corners=rank == 2)
        self.grow = nn.ModuleList([linear, transposed(8, 4, 2, stride=2)])
        self.up = nn.ModuleList([block(16, 8), block(8, 4)])
        self.out = conv(4, classes, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(self.pool(skips[-1])))
        x = skips.pop()
        for grow, up in zip(self.grow, self.up, strict=True):
            x, skip = grow(x), skips.pop()
            margins = [side for axis in range(1, x.dim() - 1) for side in (0, skip.size(-axis) - x.size(-axis))]
            x = up(torch.cat([skip, F.pad(x, margins)], dim=1))
        return self.out(x)


class UNet2d(Program):
    batch = ((2, 1, 14, 13), (3, (2, 14, 13)))

    def __init__(self):
        self.model = UNet(2, nn.BatchNorm2d, 3)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=2e-3, eps=1e-4)

    def criterion(self, logits, labels):
        predicted, actual = logits.softmax(dim=1), F.one_hot(labels, 3).permute(0, 3, 1, 2).float()
        dice = (2 * (predicted * actual).sum((2, 3)) + 1) / ((predicted + actual).sum((2, 3)) + 1)
        return F.cross_entropy(logits, labels) + 1 - dice.mean()


class UNet3d(Program):
    batch = ((2, 1, 4, 8, 8), (2, (2, 1, 4, 8, 8)))

    def __init__(self):
        self.model = UNet(3, lambda width: nn.GroupNorm(2, width), 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9, nesterov=True)

    def criterion(self, logits, labels):
        return F.binary_cross_entropy_with_logits(logits, labels.type_as(logits))


class TemporalBlock(nn.Module):
    def __init__(self, inputs, outputs, dilation):
        super().__init__()
        self.overhang = 2 * dilation
        self.convs = nn.ModuleList(
            weight_norm(nn.Conv1d(width, outputs, 3, padding=self.overhang, dilation=dilation))
            for width in (inputs, outputs)
        )
        self.downsample = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x):
        y = x
        for conv in self.convs:
            y = F.relu(conv(y)[:, :, : -self.overhang].contiguous())
        return torch.relu(y + self.downsample(x))


class TCN(Program):
    batch = ((4, 2, 20), (4, 1, 20))
    clip = 0.25

    def __init__(self):
        self.model = nn.Sequential(TemporalBlock(2, 8, 1), TemporalBlock(8, 8, 2), nn.Conv1d(8, 1, 1))
        self.criterion = nn.MSELoss()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=4e-3, eps=1e-4)


class WGANGP(Program):
    batch = ((4, 1, 8, 8), (4, 6, 1, 1), (4, 1, 1, 1))  # real images, noise, and logits of the mixing weights

    def __init__(self):
        self.generator = nn.Sequential(
            nn.ConvTranspose2d(6, 8, 4, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(True),
            nn.ConvTranspose2d(8, 1, 4, 2, 1),
            nn.Tanh(),
        )
        self.critic = nn.Sequential(
            nn.Conv2d(1, 8, 4, 2, 1),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(8, 8, 3, 1, 1, bias=False),
            nn.InstanceNorm2d(8, affine=True),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(8, 1, 4),
        )
        self.model = nn.ModuleDict({"generator": self.generator, "critic": self.critic})
        self.optimizers = {
            name: torch.optim.Adam(part.parameters(), lr=1e-3, betas=(0.0, 0.9), eps=1e-4)
            for name, part in self.model.items()
        }

    def penalty(self, real, fake, weight):
        mixed = (weight * real + (1 - weight) * fake).requires_grad_(True)
        scores = self.critic(mixed)
        slopes = torch.autograd.grad(scores, mixed, grad_outputs=torch.ones_like(scores), create_graph=True)[0]
        return ((slopes.view(real.size(0), -1).norm(2, dim=1) - 1) ** 2).mean()

    def step(self, real, noise, mixing):
        fake = self.generator(noise)
        self.critic.zero_grad()
        distance = self.critic(fake.detach()).mean() - self.critic(real).mean()
        loss = distance + 10 * self.penalty(real, fake.detach(), mixing.sigmoid())
        loss.backward()
        self.optimizers["critic"].step()
        self.generator.zero_grad()
        (-self.critic(fake).mean()).backward()
        self.optimizers["generator"].step()
        return loss.detach(), fake.detach()


class SmallCNN(Program):
    batch = ((16, 1, 12, 12), (4, (16,)))
    autocast = None

    def __init__(self):
        first = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
        second = [nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.AvgPool2d(2)]
        self.model = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(144, 4))
        self.criterion = nn.CrossEntropyLoss()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.03, momentum=0.9)

    def loss(self, inputs, targets):
        with torch.autocast(inputs.device.type, dtype=self.autocast, enabled=self.autocast is not None):
            return super().loss(inputs, targets)
