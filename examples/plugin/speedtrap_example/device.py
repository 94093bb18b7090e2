"""An imaginary device that computes on the CPU, so that the example runs anywhere."""

import speedtrap


class Abacus(speedtrap.Device):
    # A real device gives its own type, and imports here the package that registers it with torch.
    torch_type = "cpu"

    def describe(self) -> str:
        return "Abacus 3000"

    def synchronize(self) -> None:
        """Wait here until the device has finished all that it was given."""

    # It has no peak_memory, so memory reads "not measured".
