"""Greedy decoding, and the check that two runs of it agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Generated = tuple[Tensor, Tensor]
"""The new tokens, [N], and the logits that each was chosen from, [N, vocabulary]."""

# Over 32 layers, bfloat16's rounding moves the logits by 2.5%, and one layer's wrong attention or experts by over 10%.
LOGIT_TOLERANCE = 0.06


def generate(
    step: Callable[[Tensor, Tensor], Generated], caches: Sequence[Tensor], prompt: Tensor, new_tokens: int
) -> Generated:
    """Nothing here reads a value back, so a GPU never waits for Python."""
    # Both sides use one cache, and code that failed to write it must not find eager's entries there.
    for cache in caches:
        cache.zero_()
    given, positions = prompt, torch.arange(prompt.shape[1], device=prompt.device)
    tokens, logits = [], []
    for _ in range(new_tokens):
        # A CUDA graph's next replay overwrites what it returned.
        given, scores = (output.clone() for output in step(given, positions))
        positions = positions[-1:] + 1
        tokens.append(given)
        logits.append(scores)
    return torch.cat(tokens).flatten(), torch.cat(logits).flatten(1)


def logit_errors(logits: Tensor, expected: Tensor) -> Tensor:
    """For each token alone, since a mean over all would hide one wrong step."""
    errors: Tensor = (logits.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
    return errors


def check(compiled: Generated, eager: Generated) -> None:
    """The tokens have wide margins by design, so it is the logits that show a wrong attention, cache or expert."""
    for number, (token, expected) in enumerate(zip(compiled[0].tolist(), eager[0].tolist(), strict=True), 1):
        if token != expected:
            raise AssertionError(f"token {number} is {token}, and {expected} in eager")
    for number, error in enumerate(logit_errors(compiled[1], eager[1]).tolist(), 1):
        if not error <= LOGIT_TOLERANCE:
            raise AssertionError(
                f"the logits of token {number} are off by {error:.1%}; {LOGIT_TOLERANCE:.0%} is allowed"
            )
