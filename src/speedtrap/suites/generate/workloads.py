"""The generate suite's builders. One step is a whole generation: the prompt at once, then a token at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from speedtrap.core.metrics import format_bytes
from speedtrap.core.workload import Context, Inputs, Unavailable, Workload
from speedtrap.suites.common.building import on_a100, tuning
from speedtrap.suites.generate import decoding, weights
from speedtrap.suites.generate.catalog import Architecture
from speedtrap.suites.generate.model import Transformer

PROMPT_TOKENS = 6


def build_model(context: Context, shape: Architecture, new_tokens: int) -> Transformer:
    dtype = {"int8": torch.int8, "bfloat16": torch.bfloat16}[context.dtype]
    # Matrix products on a GPU want their sizes in multiples of 8.
    length = -(-(PROMPT_TOKENS + new_tokens) // 8) * 8
    if context.device == "cuda":
        with torch.device("meta"):
            needed = sum(weight.nbytes for weight in Transformer(shape, length, dtype).parameters())
        if needed > (total := torch.cuda.mem_get_info()[1]):
            raise Unavailable(f"its weights take {format_bytes(needed)}, and this GPU has {format_bytes(total)}")
    with torch.device(context.device):
        model = Transformer(shape, length, dtype)
    weights.draw(model)
    return model


def generation(context: Context, new_tokens: int, **architecture: Any) -> Workload:
    shape = Architecture(**architecture)
    model = build_model(context, shape, new_tokens)

    def prompt() -> Tensor:
        return torch.randint(shape.vocabulary, (1, PROMPT_TOKENS), device=context.device)

    def driver(compile_: Callable[..., Any]) -> Callable[..., decoding.Generated]:
        # The prompt and the single token each get a graph of their own.
        step = compile_(model, dynamic=False)
        return functools.partial(decoding.generate, step, model.caches(), new_tokens=new_tokens)

    return Workload(
        # Not the module, whose cache would be judged as a result. It is scratch space, and shows in the logits.
        model.forward,
        prompt,
        cast=False,
        driver=driver,
        check=decoding.check,
        parts={"first_token_ms": Inputs(prompt(), new_tokens=1)},
        tokens=new_tokens,
        bytes=new_tokens * model.bytes_per_token(),
        options=tuning(context),
    )


def _as_upstream(context: Context, targets: dict[str, tuple[float, float]], arguments: dict[str, Any]) -> Workload:
    workload = generation(context, **arguments)
    if context.dtype not in targets:
        return workload
    tokens_s, bandwidth_gb_s = targets[context.dtype]
    return dataclasses.replace(
        workload, targets=on_a100("cudagraphs", tokens_s=tokens_s, bandwidth_gb_s=bandwidth_gb_s)
    )


def llama_2_7b(context: Context, **arguments: Any) -> Workload:
    return _as_upstream(context, {"bfloat16": (94, 1253), "int8": (144, 957)}, arguments)


def mixtral_8x7b(context: Context, **arguments: Any) -> Workload:
    return _as_upstream(context, {"int8": (175, 1130)}, arguments)
