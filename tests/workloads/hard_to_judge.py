"""Workloads that need more than a comparison of values, each with a planted backend."""

import itertools

import torch
from planted import Block, adding_one_if, batch, changing, planted
from torch import nn

import speedtrap
from speedtrap import Workload


class _TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, x):
        return self.main(x), self.side(x)


def _unused_head(optimizer):
    fills_in_zeros = changing(lambda outputs, _: [outputs[0] + 0 * outputs[1], outputs[1]])
    return planted(_TwoHeads(), fills_in_zeros, loss=lambda output: output[0].square().mean(), optimizer=optimizer)


@speedtrap.workload
def train_unused_head_with_adamw():
    return _unused_head(torch.optim.AdamW)


@speedtrap.workload
def train_unused_head_with_sgd():
    return _unused_head(lambda parameters: torch.optim.SGD(parameters, lr=0.01))


@speedtrap.workload
def train_detached_output():
    backend = changing(lambda outputs, _: [outputs[0], outputs[1].detach()])
    return planted(_TwoHeads(), backend, loss=lambda output: output[0].square().mean())


@speedtrap.workload
def train_input_requires_grad():
    backend = changing(lambda outputs, inputs: [outputs[0] + sum(x - x.detach() for x in inputs if x.shape == (4, 8))])
    return planted(Block(), backend, lambda: batch().requires_grad_())


@speedtrap.workload
def other_layout():
    return planted(lambda x: x.sin(), changing(lambda outputs, _: [outputs[0].t().contiguous().t()]))


@speedtrap.workload
def dropped_cast():
    def drops_casts(graph, _):
        for node in graph.graph.nodes:
            if node.target == "bfloat16":
                node.replace_all_uses_with(node.args[0])
        graph.recompile()
        return graph

    return planted(lambda x: x.bfloat16().float() * 2, drops_casts)


class _Indexed(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index

    def forward(self, x, rows):
        return x + rows[self.index]


@speedtrap.workload
def recompile_limit():
    torch._logging.set_logs(dynamo=50)
    blocks = [torch.compile(_Indexed(index), backend="eager") for index in range(12)]

    def step(x, rows):
        for block in blocks:
            x = block(x, rows)
        return x

    return Workload(step, (batch(), [batch() for _ in blocks]))


@speedtrap.workload
def compiled_behind_our_back():
    from torch._dynamo.eval_frame import optimize

    return Workload(optimize("eager")(Block()), batch)


def _with_atomics(backend):
    luck = itertools.count()

    @torch.compiler.disable
    def add_up(x):
        return x if torch.are_deterministic_algorithms_enabled() else x * (1 + 1e-3 * (next(luck) % 7))

    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    return Workload(lambda x: compiled(add_up(x)), batch)


@speedtrap.workload
def nondeterministic_kernel():
    return _with_atomics("eager")


@speedtrap.workload
def nondeterministic_kernel_hides_no_fault():
    return _with_atomics(adding_one_if(lambda _: not torch.are_deterministic_algorithms_enabled()))


def _with_tf32(error):
    torch.set_float32_matmul_precision("high")

    def round_off(outputs, _):
        return [outputs[0] * (1 + error * (torch.get_float32_matmul_precision() != "highest"))]

    return planted(lambda x: x.sin(), changing(round_off))


@speedtrap.workload
def tf32():
    return _with_tf32(1e-3)


@speedtrap.workload
def tf32_hides_no_fault():
    return _with_tf32(0.05)


def _cancelling(x):
    """Eager loses three digits here, and takes a megabyte for each sample."""
    return (x[:, None] + 3e3).expand(-1, 1 << 15, -1).contiguous()[:, 0] - 3e3


def _exact_unless(condition):
    return lambda *_: lambda x: [x + bool(condition(x))]


@speedtrap.workload
def large_and_exact():
    return planted(_cancelling, _exact_unless(lambda x: False), lambda: torch.randn(1000, 8) / 30)


@speedtrap.workload
def large_and_wrong_at_its_batch():
    return planted(_cancelling, _exact_unless(lambda x: len(x) > 8), lambda: torch.randn(1000, 8) / 30)


def _without_float64(error):
    def step(x):
        assert x.dtype != torch.float64
        return x.sin()

    return planted(step, changing(lambda outputs, _: [outputs[0] * (1 + error)]))


@speedtrap.workload
def no_float64_and_a_little_off():
    return _without_float64(5e-4)


@speedtrap.workload
def no_float64_and_far_off():
    return _without_float64(0.05)


@speedtrap.workload
def page_faults():
    # Above 32 MiB, glibc maps every allocation afresh.
    return planted(lambda x: x.expand(1 << 21, -1).add(1)[-1].clone(), "eager", torch.randn(1, 8))


@speedtrap.workload
def float64_is_unrelated():
    return planted(lambda x: x * torch.finfo(x.dtype).eps * 1e7, changing(lambda outputs, _: [outputs[0] * 1.5]))


@speedtrap.workload
def no_float64_and_off_in_16_bits():
    def step(x):
        assert x.dtype != torch.float64
        return x.sin()

    return planted(step, changing(lambda outputs, _: [outputs[0] * 1.05]), lambda: batch().bfloat16(), cast=False)


@speedtrap.workload
def static_address():
    x = batch()
    torch._dynamo.mark_static_address(x, guard=True)
    return planted(lambda x: x.add_(1).sin(), "eager", x)


@speedtrap.workload
def gathers_its_outputs():
    compiled, seen = torch.compile(Block(), backend="eager"), []
    return Workload(lambda x: seen.append(compiled(x)) or seen[-1], batch)


class _Masks(torch.autograd.Function):
    @staticmethod
    def forward(context, x, draws_again):
        context.mask, context.draws_again = torch.rand_like(x).lt(0.5), draws_again
        return x * context.mask

    @staticmethod
    def backward(context, gradient):
        return gradient * (torch.rand_like(gradient).lt(0.5) if context.draws_again else context.mask), None


def _own_dropout(draws_again):
    def backend(graph, _):
        # The first draw puts it out of step with eager's generator.
        return lambda weight: [torch.rand(1), _Masks.apply(weight, draws_again)][1:]

    holder = nn.ParameterList([torch.randn(4096)])
    masked = torch.compile(lambda weight: weight * torch.rand_like(weight).lt(0.5), backend=backend)
    return Workload(lambda: masked(holder[0]), (), loss=lambda output: output.sum().div(64).add(3).square())


@speedtrap.workload
def train_own_dropout():
    return _own_dropout(draws_again=False)


@speedtrap.workload
def train_backward_draws_again():
    return _own_dropout(draws_again=True)


@speedtrap.workload
def returns_a_generator():
    return planted(lambda x: (x.sin(), iter([x.cos()])), "eager")


@speedtrap.workload
def train_behind_a_layer_scale():
    main, inner = Block(), nn.Linear(8, 8)
    reverses_gradients = changing(lambda outputs, _: [2 * outputs[0].detach() - outputs[0]])
    scaled = torch.compile(lambda x: x * 1e-7, backend=reverses_gradients)
    return Workload(lambda x: main(x) + scaled(inner(x)), batch)


def _gradient_off_by_3_percent(condition):
    model = Block()
    first = model.linear.bias.detach().clone()

    def change(outputs, _):
        return [outputs[0] + 0.03 * condition(model.linear.bias, first) * (outputs[0] - outputs[0].detach())]

    return planted(model, changing(change))


@speedtrap.workload
def train_unlucky_on_one_set_of_weights():
    return _gradient_off_by_3_percent(torch.equal)


@speedtrap.workload
def train_a_little_off_on_all_weights():
    return _gradient_off_by_3_percent(lambda *_: True)
