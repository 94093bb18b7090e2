from speedtrap.core.suite import Entry, Suite

SUITE = Suite(
    "smoke",
    "small real architectures that need only torch",
    [
        Entry(name, f"speedtrap.suites.smoke.models:{name}", batch_size=batch_size)
        for name, batch_size in (("mlp_mixer", 16), ("resnet8", 32), ("gpt", 4))
    ],
)
