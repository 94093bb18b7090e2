import a_package_that_is_not_there  # noqa: F401
import torch


class Unreachable(torch.nn.Module):
    def get_example_inputs(self):
        return ()
