"""Plants known faults on a device, measures them as any workload is measured, and checks what was read."""
