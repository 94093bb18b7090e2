import torch
from torch import nn

from speedtrap import Context, Workload


def perceptron(context: Context, width: int) -> Workload:
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    return Workload(model, lambda: torch.randn(context.batch_size, width))
