"""A vendor's plug-in. This file is read while planning, so it is plain data and leaves torch alone."""

from speedtrap import Config, Entry, Skip, Suite

FUSED = Config(
    "abacus_fused",
    "the example's own backend",
    backend="speedtrap_example.backend:compile_graph",
    options={"drop_dead_code": True},
    devices=("abacus",),
)

MODELS = Suite(
    "abacus_models",
    "the example's own workloads",
    [
        Entry("narrow", "speedtrap_example.models:perceptron", {"width": 64}, batch_size=8),
        Entry(
            "wide",
            "speedtrap_example.models:perceptron",
            {"width": 512},
            batch_size=8,
            skips=(Skip("the abacus has no float16", dtypes=("float16",)),),
        ),
    ],
)
