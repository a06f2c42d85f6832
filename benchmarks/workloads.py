"""The models and loaders that are timed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    loader: Callable[[], DataLoader]
    steps: int
    """How many are timed."""
    warm_up: int = 20
    precision: str = "32-true"
    optimizer: type = torch.optim.SGD
    has_defaults: bool = False
    """Whether the Trainer keeps its logger, progress bar and checkpoints, and the model logs its loss."""


def mlp(width, layers=4):
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())))


def transformer(width, layers):
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, layers)


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.main = nn.Sequential(
            *(convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, images):
        return (self.main(images) + self.shortcut(images)).relu_()


def resnet50():
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class Lookups(nn.Module):
    """Scattered reads from a frozen table far larger than any cache, which a small head learns from."""

    def __init__(self, rows, width, per_sample):
        super().__init__()
        self.shape, self.head, self.table = (rows, width, per_sample), mlp(width, 2), None

    def forward(self, batch):
        rows, width, per_sample = self.shape
        if self.table is None:  # Not a buffer, which DDP would broadcast at every step.
            self.table = torch.randn(rows, width, device=batch.device)
            self.rows = torch.randint(rows, (len(batch), per_sample), device=batch.device)
        return self.head(nn.functional.embedding(self.rows, self.table).mean(1))


class Made(Dataset):
    """Samples that cost a worker ``effort`` passes over their data, as decoding and augmenting would."""

    def __init__(self, shape, effort):
        self.sample, self.effort = torch.randn(shape), effort

    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        sample = self.sample
        for _ in range(self.effort):
            sample = sample.flip(-1) * 1.001
        return (sample,)


def in_memory(width, batch):
    return DataLoader(TensorDataset(torch.randn(width).expand(200_000, width)), batch)


def by_workers(shape, batch, workers, effort=1):
    return DataLoader(Made(shape, effort), batch, num_workers=workers, pin_memory=torch.cuda.is_available())


def on_gpu(model, loader, steps, warm_up=25):
    return Workload(model, loader, steps, warm_up, "bf16-mixed", torch.optim.AdamW)


def with_defaults(workloads, *names):
    return {f"{name}, defaults on": replace(workloads[name], has_defaults=True) for name in names} | workloads


CPU = {
    "small MLP": Workload(lambda: mlp(64), lambda: in_memory(64, 32), 300),
    "large MLP": Workload(lambda: mlp(1024), lambda: in_memory(1024, 128), 20, warm_up=3),
    "embeddings": Workload(lambda: Lookups(1 << 20, 16, 2048), lambda: in_memory(1, 128), 80, warm_up=5),
    "loader-bound": Workload(lambda: mlp(64), lambda: by_workers((64,), 32, 1, effort=100), 60, warm_up=5),
}
GPU = {
    "ResNet-50, batch 256": on_gpu(resnet50, lambda: by_workers((3, 224, 224), 256, 8), 16),
    "small transformer": on_gpu(lambda: transformer(512, 12), lambda: by_workers((128, 512), 8, 4), 40),
    "large transformer": on_gpu(lambda: transformer(1024, 12), lambda: by_workers((512, 1024), 32, 4), 16),
    "embeddings": on_gpu(lambda: Lookups(1 << 26, 4, 8192), lambda: in_memory(1, 1024), 100),
    "loader-bound": on_gpu(lambda: mlp(224), lambda: by_workers((3, 224, 224), 32, 8, effort=100), 64),
}
CPU = with_defaults(CPU, "small MLP", "large MLP")
GPU = with_defaults(GPU, "small transformer", "ResNet-50, batch 256")
