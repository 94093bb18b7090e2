"""Backends with one fault each, which is gone while FAULTS_ARE_MENDED is set."""

import os

import torch


def _replacing(name, faulty, when=lambda node: True):
    def backend(module, _):
        for node in module.graph.nodes:
            is_it = getattr(node.target, "__name__", node.target) == name
            if is_it and "FAULTS_ARE_MENDED" not in os.environ and when(node):
                node.op, node.target = "call_function", faulty
        module.recompile()
        return module.forward

    return backend


def _tanh_with_half_its_gradient(x):
    return (x.tanh() + x.tanh().detach()) / 2


def _tanh_that_ignores_strides(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride()).tanh()


def _sigmoid(x):
    return x.sigmoid()


def _same(x):
    return x


def _add_with_a_bad_value(x, y):
    return x + y + (x == 1234.5)


def _raise(_):
    raise NotImplementedError("no lowering for tanh")


def _abort(_):
    os.abort()


def _is_dynamic(node):
    return not all(isinstance(size, int) for size in node.meta["example_value"].shape)


bad_gradient = _replacing("tanh", _tanh_with_half_its_gradient)
bad_strides = _replacing("tanh", _tanh_that_ignores_strides)
bad_when_dynamic = _replacing("tanh", _sigmoid, _is_dynamic)
no_copy = _replacing("clone", _same)
bad_value = _replacing("add", _add_with_a_bad_value)
bad_by_a_variable = _replacing("add", _add_with_a_bad_value, lambda _: "TORCHDYNAMO_PLANTED" in os.environ)
raises = _replacing("tanh", _same, _raise)
aborts = _replacing("tanh", _same, _abort)


def forgets_sharing(module, _):
    def run(*arguments):
        copies = [argument.clone() for argument in arguments]
        outputs = module(*copies)
        arguments[0].copy_(copies[0])
        return outputs

    return module.forward if "FAULTS_ARE_MENDED" in os.environ else run
