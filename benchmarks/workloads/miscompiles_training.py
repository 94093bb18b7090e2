"""Silent miscompiles from public reports that show under --mode training, on the CPU with torch 2.14.1."""

import torch

import speedtrap


class CeilModePooling(torch.nn.Sequential):
    """Average pooling's last, overhanging window gets too small a gradient: pytorch/pytorch#198119."""

    def __init__(self):
        super().__init__(torch.nn.Conv2d(3, 4, 3, padding=1), torch.nn.AvgPool2d(3, stride=2, ceil_mode=True))

    def get_example_inputs(self):
        return (torch.randn(2, 3, 8, 8),)


@speedtrap.workload
def hook_on_returned_features():
    """A gradient hook on a returned intermediate misses the gradient from its later uses: pytorch/pytorch#91468."""

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = torch.nn.Linear(16, 8)
            self.head = torch.nn.Linear(8, 4)

        def forward(self, x):
            features = self.backbone(x).tanh()
            return self.head(features), features

    model = Classifier()

    def driver(compile):
        run = compile(model)

        def step(x):
            logits, features = run(x)
            features.register_hook(lambda grad: None if grad is None else grad * 0.1)
            return logits

        return step

    return speedtrap.Workload(model, lambda: torch.randn(4, 16), driver=driver)


class BoundedBfloat16(torch.nn.Module):
    """hardtanh drops the gradient of bfloat16 values at its rounded bound: pytorch/pytorch#185472."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(16).clamp(-0.7, 0.7))

    def forward(self, x):
        return x * torch.nn.functional.hardtanh(self.gain.bfloat16(), -0.7, 0.7)

    def get_example_inputs(self):
        return (torch.randn(4, 16),)
