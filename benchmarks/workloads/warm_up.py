"""One small model, compiled before any timing so that neither tool pays for the machine's first compile."""

import torch


class WarmUp(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 64)

    def forward(self, x):
        return super().forward(x).sin()

    def get_example_inputs(self):
        return (torch.randn(8, 64),)
