"""Silent miscompiles from public reports that show in inference, on the CPU with torch 2.14.1."""

import collections
import random

import torch
import torch.nn.functional as F

import speedtrap


@speedtrap.workload
def mirrored_after_row_update():
    """After an indexed write, adding the flipped tensor reads rows already overwritten: pytorch/pytorch#198270."""

    def symmetrize(grid, rows, fresh):
        grid[rows] = fresh
        grid += grid.flip(0)
        return grid

    return speedtrap.Workload(symmetrize, lambda: (torch.randn(8, 16), torch.tensor([1, 4]), torch.randn(2, 16)))


@speedtrap.workload
def flushed_accumulator():
    """The patched copy of an accumulator is wiped when the accumulator is cleared: pytorch/pytorch#198094."""

    def flush(totals, header):
        packet = totals.slice_scatter(header, dim=0, start=0, end=2)
        totals.zero_()
        return packet

    return speedtrap.Workload(flush, lambda: (torch.randn(6, 16), torch.randn(2, 16)))


@speedtrap.workload
def snapshot_shares_the_cache():
    """The returned snapshot is the cache's own memory, so a write to one changes both: pytorch/pytorch#195451."""

    def store(cache, entry):
        snapshot = cache.slice_scatter(entry, dim=0, start=0, end=1)
        cache.copy_(snapshot)
        return snapshot

    return speedtrap.Workload(store, lambda: (torch.randn(6, 16), torch.randn(1, 16)))


@speedtrap.workload
def annealed_huber_loss():
    """From the third Python float on, the loss keeps the second one's delta: pytorch/pytorch#197889."""

    def robust_loss(prediction, target, width):
        return F.huber_loss(prediction * width, target, delta=width * 0.5, reduction="none")

    batches = [(torch.randn(8, 16), torch.randn(8, 16), width) for width in (2.0, 1.5, 0.7, 0.3)]
    return speedtrap.Workload(robust_loss, batches)


@speedtrap.workload
def half_precision_policy_sample():
    """Sampling around a float16 mean returns float32, where eager returns float16: pytorch/pytorch#194547."""

    def act(mean, log_std):
        return torch.distributions.Normal(mean.half(), log_std.exp()).sample()

    return speedtrap.Workload(act, lambda: (torch.randn(32, 6), torch.randn(32, 6) * 0.1))


@speedtrap.workload
def usage_counter_in_closure():
    """A helper object's method never updates the dict of counts it closes over: pytorch/pytorch#197896."""
    usage = {"rows": 0}

    class Meter:
        def record(self, batch):
            usage["rows"] += batch.shape[0]

    def score(batch):
        Meter().record(batch)
        return batch.softmax(-1)

    return speedtrap.Workload(score, lambda: torch.randn(4, 16))


class LruAdapters(torch.nn.Module):
    """Marking an entry as recently used leaves the OrderedDict in its old order: pytorch/pytorch#198189."""

    def __init__(self):
        super().__init__()
        self.adapters = collections.OrderedDict((name, torch.randn(16)) for name in ("en", "fr", "de"))

    def forward(self, hidden, language):
        self.adapters.move_to_end(language)
        return hidden + self.adapters[language]

    def get_example_inputs(self):
        return torch.randn(4, 16), "en"


class _Axis:
    pass


class AlternatingSweep(torch.nn.Module):
    """A phase chosen with `is` sticks after two calls, and stops alternating: pytorch/pytorch#196173."""

    def __init__(self):
        super().__init__()
        self.rows, self.columns = _Axis(), _Axis()
        self.phase = self.rows

    def forward(self, plan):
        if self.phase is self.rows:
            self.phase = self.columns
            return plan / plan.sum(1, keepdim=True)
        self.phase = self.rows
        return plan / plan.sum(0, keepdim=True)

    def get_example_inputs(self):
        return (torch.rand(8, 8) + 0.1,)


@speedtrap.workload
def private_generator_jitter():
    """With dynamic shapes, a random.Random repeats a draw and stops advancing: pytorch/pytorch#196437."""
    generator = random.Random(7)

    def jitter(signal):
        return signal + generator.randint(1, 50)

    signals = [torch.randn(shape) for shape in ((1,), (1, 16), (4, 4), (4, 8))]
    return speedtrap.Workload(jitter, signals, driver=lambda compile: compile(jitter, dynamic=True))


@speedtrap.workload
def rounding_keeps_negative_zero():
    """Adding zeros no longer turns -0.0 into 0.0, so the result's sign bits differ: pytorch/pytorch#189799."""

    def snap(offsets):
        cells = offsets.round()
        return cells + torch.zeros_like(cells)

    return speedtrap.Workload(snap, lambda: torch.randn(8, 16))


@speedtrap.workload
def darkest_pixel():
    """The minimum of a short uint8 row comes out as 0: pytorch/pytorch#191499."""
    return speedtrap.Workload(lambda patch: patch.min(), lambda: torch.randint(10, 250, (5, 5), dtype=torch.uint8))


@speedtrap.workload
def unassigned_cluster_accepted():
    """Eager rejects the label -1; compiled adds those points to the last cluster: pytorch/pytorch#185885."""

    def cluster_sums(points, labels):
        return points.new_zeros(3, points.shape[1]).index_add(0, labels, points)

    def driver(compile):
        sums = compile(cluster_sums)

        def step(points, labels):
            try:
                return sums(points, labels)
            except (IndexError, RuntimeError):
                known = labels >= 0
                return sums(points[known], labels[known])

        return step

    labels = torch.tensor([0, 2, -1, 1, 1, -1])
    return speedtrap.Workload(cluster_sums, lambda: (torch.randn(6, 8), labels), driver=driver)


class _RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad

    @staticmethod
    def jvp(ctx, tangent):
        return tangent


@speedtrap.workload
def quantizer_sensitivity():
    """torch.func.jvp ignores a straight-through Function's own rule and gives zeros: pytorch/pytorch#192985."""

    def sensitivity(weights, direction):
        return torch.func.jvp(lambda w: _RoundThrough.apply(w * 4) / 4, (weights,), (direction,))

    return speedtrap.Workload(sensitivity, lambda: (torch.randn(8, 16), torch.randn(8, 16)))


@speedtrap.workload
def loudest_segment():
    """argmax after pooling a transposed input points at the wrong element: pytorch/pytorch#193492."""

    def loudest(energy):
        return F.adaptive_avg_pool1d(energy.transpose(0, 1), 2).argmax()

    return speedtrap.Workload(loudest, lambda: torch.rand(5, 4, 3))


@speedtrap.workload
def legacy_constructor_shape():
    """torch.Tensor(x.size()) has one element per dimension, not x's shape: pytorch/pytorch#196467."""

    def keep_probabilities(features):
        return torch.Tensor(features.size()).fill_(0.9)

    return speedtrap.Workload(keep_probabilities, lambda: torch.randn(4, 16))


@speedtrap.workload
def late_forward_hook():
    """A forward hook registered after the first call is never run: pytorch/pytorch#117758."""
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))

    def driver(compile):
        run = compile(model)

        def ablation_effect(x):
            intact = run(x)
            with model[1].register_forward_hook(lambda module, args, output: output * 0.5):
                return intact - run(x)

        return ablation_effect

    return speedtrap.Workload(model, lambda: torch.randn(4, 16), driver=driver)


@speedtrap.workload
def reseeded_gain():
    """random.seed inside the function is ignored on the first call only: pytorch/pytorch#197101."""

    def augment(audio):
        random.seed(1234)
        return audio * random.randint(50, 150) / 100

    return speedtrap.Workload(augment, lambda: torch.randn(4, 64))
