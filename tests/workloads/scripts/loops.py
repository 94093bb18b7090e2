"""Small scripts as people write them: `loops.py NAME`. Only one of them knows of speedtrap."""

import atexit
import itertools
import os
import queue
import random
import sys
import threading
import time
from pathlib import Path

import torch
import torch.utils.checkpoint
from torch import nn

NAME = sys.argv[1]


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def batch(rows=4):
    return torch.randn(rows, 8)


def planted(change):
    return lambda graph, _: lambda *inputs: [change(output) for output in graph(*inputs)]


def train(model, steps=None, rows=lambda: 4):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in itertools.islice(itertools.count(), steps):
        model(batch(rows())).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def endless():
    """A loader with a worker, an evaluation first, accumulation, and two ways of saving."""
    model = torch.compile(network(), backend="aot_eager")
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(
        batch(100_000), 4, num_workers=1, worker_init_fn=lambda _: Path("loader.pid").write_text(str(os.getpid()))
    )
    atexit.register(Path("saved-at-exit").touch)
    try:
        with torch.no_grad():
            sum(model(batch()).sum() for _ in range(50))
        for index, x in enumerate(loader):
            model(x).square().mean().backward()
            time.sleep(0.01)
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    finally:
        Path("saved-in-finally").touch()


def wrong_gradient():
    model = nn.Sequential(Normalised(), Normalised())
    model[0].compile(backend="eager")
    model[1].compile(backend=planted(lambda x: 2 * x - x.detach()))  # The faulty line.
    train(model)


def wrong_under_checkpointing():
    first, block = network(), torch.compile(Normalised(), backend=planted(lambda x: 2 * x - x.detach()))
    optimizer = torch.optim.SGD(block.parameters())
    while True:
        torch.utils.checkpoint.checkpoint(block, first(batch()), use_reentrant=True).square().mean().backward()
        optimizer.step()


def backward_draws_again():
    def backend(graph, _):
        def run(*inputs):
            torch.rand(1)  # Out of step with eager's generator, as Inductor is.
            [seen], [other] = graph(*inputs), graph(*inputs)
            return [seen.detach() + other - other.detach()]

        return run

    model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Dropout(0.8), nn.Linear(512, 8))
    train(torch.compile(model, backend=backend))


def slow_now_and_then():
    wave = torch.compile(torch.sin, backend="eager")
    for index in itertools.count():
        wave(batch())
        time.sleep(0.002 if index % 4 else 0.1)


def whole_step():
    """Backward and the optimizer are inside the compiled function."""
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    @torch.compile(backend="eager")
    def step(model, x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    while True:
        step(model, batch())


class Cache:
    def __init__(self):
        self.keys, self.length = torch.zeros(4, 8), torch.zeros(1, dtype=torch.long)


def rounds():
    """Inference under autocast: one call to encode and four to decode, on a cache that each request fills."""
    model = network()
    encode = torch.compile(model, backend="eager")

    @torch.compile(backend="eager")
    def decode(x, cache):
        cache.keys.index_copy_(0, cache.length, x.float())
        cache.length += 1
        return model(cache.keys).sum(0, keepdim=True)

    with torch.inference_mode(), torch.autocast("cpu"):
        while True:
            x, cache = encode(batch(1)), Cache()
            for _ in range(4):
                x = decode(x, cache)
                time.sleep(0.005)


def marked():
    import speedtrap

    wave = torch.compile(torch.sin, backend="eager")
    while True:
        for _ in range(2):
            wave(batch())
            time.sleep(0.01)
        speedtrap.step()


def changing_shapes():
    model = torch.compile(network(), backend="eager")
    with torch.no_grad():
        while True:
            rows = random.choice([2, 12])
            model(batch(rows))
            time.sleep(rows / 1e3)


def wrong_on_a_later_shape():
    """Once, after many other shapes; and the script then fails its own assertion."""
    model = torch.compile(network(), backend=planted(lambda x: x + 9 * (len(x) == 1)))
    rows = itertools.chain(range(2, 14), itertools.repeat(1))
    while True:
        loss = model(batch(next(rows))).square().mean()
        loss.backward()
        assert loss < 9


def short():
    """With dropout, which the check must compile again after the script has ended."""
    train(torch.compile(nn.Sequential(network(), nn.Dropout(0.1))), steps=24)
    Path("saved-by-short").touch()


def too_short():
    train(torch.compile(network(), backend="eager"), steps=3)


def raises():
    train(torch.compile(network(), backend="eager"), steps=3)
    raise KeyError("no such batch")


def does_not_compile():
    try:
        train(torch.compile(network(), backend=lambda *_: 1 / 0))
    finally:
        Path("saved-after-a-compile-error").touch()


def waits_for_its_loader():
    """Eager is slower than the loader, which then fills its queue, and compiled is faster."""
    batches = queue.Queue(8)

    def load():
        while True:
            time.sleep(0.04)
            batches.put(batch())

    def forward(x):
        if not torch.compiler.is_compiling():
            time.sleep(0.15)
        return x.sin()

    threading.Thread(target=load, daemon=True).start()
    forward = torch.compile(forward, backend="eager")
    while True:
        forward(batches.get())


def has_nothing_to_compile():
    count = torch.compile(lambda number: number + 1, backend="eager")
    while True:
        count(1)


def forgets_the_compiled_model():
    torch.compile(model := network())
    train(model, steps=3)


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = network(), nn.BatchNorm1d(8)

    def forward(self, x):
        return self.norm(self.inner(x))


def ranks():
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Normalised())
    model = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.AdamW(model.parameters())
    try:
        while True:
            model(batch()).square().mean().backward()
            time.sleep(0.02 * torch.distributed.get_rank())
            optimizer.step()
    finally:
        Path("saved-by-a-rank").touch()


globals()[NAME]()
