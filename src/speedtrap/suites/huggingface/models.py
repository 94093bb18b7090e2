"""Builds a transformers model with random weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from speedtrap.core.errors import unknown
from speedtrap.core.workload import Context, Unavailable, Workload
from speedtrap.suites.common import building, weights
from speedtrap.suites.common.allowances import tolerance_for
from speedtrap.suites.huggingface import inputs
from speedtrap.suites.huggingface.catalog import ALLOWANCES, SUITE

_UNIT_SIZED = 0.5


def check_setup() -> None:
    building.require_library("transformers", SUITE.name)


def build(
    context: Context, name: str, class_name: str, settings: dict[str, Any], length: int, sgd: bool, labels: bool
) -> Workload:
    model_class, config = _from_class(name, class_name, settings) if class_name else _from_hub(name)
    for part in _with_parts(config):
        building.zero_drop_rates(part)
        # A cache serves generation, and a single pass would only fill it.
        part.use_cache = False
    if model_class.__name__.endswith("SequenceClassification") and getattr(config, "pad_token_id", None) is None:
        # Decoders classify by the last token before the padding, and refuse a batch unless they know that token.
        config.pad_token_id = 0
    with building.made_on(context.device, context.dtype):
        model = model_class(config)
    building.turn_off_dropout(model)
    weights.vary_constants(model)
    _shrink_logits(model)

    def forward() -> None:
        drawn = inputs.draw(model, 1, length, labels=False).items()
        model(**{key: x.to(model.device, model.dtype if x.is_floating_point() else None) for key, x in drawn})

    weights.fit_normalisations(model, forward)
    return Workload(
        model.train(context.mode == "training"),
        lambda: inputs.draw(model, context.batch_size or 1, length, labels or context.mode == "training"),
        optimizer=building.optimizer(context, sgd),
        tolerance=tolerance_for(ALLOWANCES, name, context),
    )


def _shrink_logits(model: Any) -> None:
    """T5's family starts its output layer at unit size. In mT5 the logits reach 100, and their softmax is denormal."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    if head is not None and (weight := head.detach())[-1].std() > _UNIT_SIZED:
        weight.mul_(weight.shape[-1] ** -0.5)


def _with_parts(config: Any) -> Iterator[Any]:
    """A configuration and those inside it, such as an image model's and a text model's."""
    yield config
    for value in list(vars(config).values()):
        if hasattr(value, "model_type"):
            yield from _with_parts(value)


def _from_class(name: str, class_name: str, settings: dict[str, Any]) -> tuple[Any, Any]:
    import transformers

    model_class: Any = getattr(transformers, class_name, None)
    if getattr(model_class, "config_class", None) is None:
        if any(entry.name == name for entry in SUITE.entries):
            raise Unavailable(f"transformers {transformers.__version__} has no {class_name}")
        models = [other for other in dir(transformers) if "For" in other and other != class_name]
        raise unknown(f"model class in transformers {transformers.__version__}", class_name, models)
    return model_class, model_class.config_class(**settings)


def _from_hub(name: str) -> tuple[Any, Any]:
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise Unavailable(_why_no_configuration(name, error)) from error
    for class_name in config.architectures or ():
        if hasattr(transformers, class_name):
            return getattr(transformers, class_name), config
    if type(config) not in transformers.MODEL_MAPPING:
        raise Unavailable(f"transformers {transformers.__version__} has no model for the configuration of {name}")
    found = transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple) else found, config


def _why_no_configuration(name: str, error: Exception) -> str:
    if type(error.__cause__).__name__ == "GatedRepoError":
        return f"{name} is gated: accept its terms on the Hugging Face Hub, and set HF_TOKEN"
    if "trust_remote_code" in str(error):
        return f"{name} needs code from its own repository, which speedtrap never runs"
    said = str(error).strip().partition("\n")[0][:200]
    if isinstance(error, OSError):
        return f"no configuration for {name}; check the name, the network and, if it is gated, HF_TOKEN ({said})"
    return f"transformers cannot read the configuration of {name} ({said})"
