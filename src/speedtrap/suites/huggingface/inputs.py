"""Random inputs for a transformers model, and the labels that make it compute its own loss."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from speedtrap.core.workload import Unavailable

_CHOICES = 3
_IMAGE_SIZE = 224
_SOUND_SAMPLES = 10_000
_PREDICTS_TOKENS = ("MaskedLM", "CausalLM", "LMHeadModel", "WithLMHead", "WithLMHeadModel", "ConditionalGeneration")


def draw(model: Any, batch_size: int, length: int, labels: bool) -> dict[str, Tensor]:
    config, kind = model.config, type(model).__name__
    text = config.get_text_config(decoder=True)
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_target_positions"))
    # XLNet writes "no limit" as -1.
    length = min([length, *(limit for limit in limits if limit and limit > 0)])
    shape = (batch_size, _CHOICES, length) if kind.endswith("MultipleChoice") else (batch_size, length)
    takes = inspect.signature(model.forward).parameters
    main = model.main_input_name
    if main == "input_ids":
        inputs = {main: _tokens(text, shape)}
        # Models such as CLIP compare texts with images, and need both.
        if hasattr(model, "visual_projection") or hasattr(model, "logit_scale"):
            inputs |= {"pixel_values": _images(config, batch_size)} if "pixel_values" in takes else {}
    elif main == "pixel_values":
        inputs = {main: _images(config, batch_size)}
    elif main == "input_values":
        inputs = {main: torch.randn(batch_size, _SOUND_SAMPLES)}
    elif main == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # Whisper's encoder halves the frames.
        inputs = {main: torch.randn(batch_size, config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        raise Unavailable(f"speedtrap cannot make up the {main} that {kind} takes; give them in a workload file")
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = _tokens(text, shape)
    return inputs | _labels(kind, config, text, shape) if labels else inputs


def _tokens(config: Any, shape: tuple[int, ...]) -> Tensor:
    tokens = torch.randint(config.vocab_size, shape)
    end = getattr(config, "eos_token_id", None)
    if config.model_type in ("bart", "mbart", "plbart", "t5", "mt5") and isinstance(end, int):
        # Their classifiers read the end token, and demand as many in every sample.
        tokens[tokens == end] = end + 1
        tokens[..., -1] = end
    return tokens


def _images(config: Any, batch_size: int) -> Tensor:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(vision, "image_size", _IMAGE_SIZE)
    height, width = (size, size) if isinstance(size, int) else size
    return torch.randn(batch_size, getattr(vision, "num_channels", 3), height, width)


def _labels(kind: str, config: Any, text: Any, shape: tuple[int, ...]) -> dict[str, Tensor]:
    """None for other heads, which are trained with speedtrap's default loss."""
    samples, length = shape[:1], shape[-1]
    if kind.endswith(_PREDICTS_TOKENS):
        return {"labels": torch.randint(text.vocab_size, shape)}
    if kind.endswith("ForQuestionAnswering"):
        return {"start_positions": torch.randint(length, samples), "end_positions": torch.randint(length, samples)}
    if kind.endswith("MultipleChoice"):
        return {"labels": torch.randint(_CHOICES, samples)}
    # With one label or several at once, the loss wants real numbers in place of a class.
    if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
        return {}
    if kind.endswith("TokenClassification"):
        return {"labels": torch.randint(config.num_labels, shape)}
    if kind.endswith(("SequenceClassification", "ImageClassification", "AudioClassification")):
        return {"labels": torch.randint(config.num_labels, samples)}
    return {}
