from __future__ import annotations

import dataclasses

from speedtrap.core.suite import Entry, Skip, Suite
from speedtrap.core.workload import Tolerance
from speedtrap.suites.common.allowances import Allowance, for_mixed_training
from speedtrap.suites.huggingface.architectures import describe

_FEW_OUTPUTS = "PyTorch's nightly allows this much for its output, which is only two numbers a sample"
ALLOWANCES = (
    for_mixed_training(0.02, "MT5ForConditionalGeneration"),
    Allowance(Tolerance(5e-3, _FEW_OUTPUTS), ("GPT2ForSequenceClassification",), ("cpu",), ("inference",)),
    Allowance(Tolerance(4e-3, _FEW_OUTPUTS), ("GPT2ForSequenceClassification",), modes=("inference",)),
)

_CPU_REASON = "on the CPU, the least that can be dynamic, as a step takes seconds on two cores"
_PROMPT_LENGTH = 1000

_NOT_COPIED = Skip("PyTorch's nightly leaves it out, as its harness cannot copy the model")
_TOO_LARGE = Skip("PyTorch's nightly leaves it out as too large")
_FAILS_UPSTREAM = Skip("PyTorch's nightly leaves it out, as it fails there even with a batch of 1")
_NOT_IMPORTED = Skip("PyTorch's nightly leaves it out, as its code does not import there")
_CONTROL_FLOW = Skip(
    "it branches on its data, which export cannot capture",
    configs=("aot_inductor", "aot_inductor_freezing"),
)
_NO_FOURIER = Skip(
    "torch has no 16-bit Fourier transform for its width of 768; use float32 or amp", dtypes=("bfloat16", "float16")
)
_ONLY_GENERATES = Skip("PyTorch's nightly only generates with it", modes=("training",))
_TOO_LARGE_FOR_CPU = Skip("its weights take 10 GB in float32", devices=("cpu",))


def _model(name: str, batch_size: int, *skips: Skip, sgd: bool = False) -> Entry:
    return Entry(
        name,
        "speedtrap.suites.huggingface.models:build",
        {"name": name, **describe(name), "sgd": sgd, "labels": True},
        batch_size=batch_size,
        cpu_batch_size=min(batch_size, 2),
        batch_size_reason=f"what PyTorch's nightly runs on a GPU; {_CPU_REASON}",
        skips=skips,
        imports=("transformers.modeling_utils", "transformers.generation.utils", "transformers.modeling_layers"),
        setup_check="speedtrap.suites.huggingface.models:check_setup",
    )


def _generator(name: str, *skips: Skip, length: int = _PROMPT_LENGTH) -> Entry:
    """The step is the forward pass over the prompt, which is the part that PyTorch's nightly checks."""
    entry = _model(name, 1, *skips, _ONLY_GENERATES)
    arguments = entry.arguments | {"length": length, "labels": False}
    return dataclasses.replace(entry, arguments=arguments, batch_size_reason="one prompt, as in PyTorch's nightly")


def _other(name: str) -> Entry:
    reason = f"a modest size for a model whose needs are unknown; {_CPU_REASON}"
    return dataclasses.replace(_model(name, 4), batch_size_reason=reason)


SUITE = Suite(
    "huggingface",
    "models from transformers; any other by its class or its Hub name",
    [
        _model("AlbertForMaskedLM", 4, sgd=True),
        _model("AllenaiLongformerBase", 4, _CONTROL_FLOW),
        _model("BartForCausalLM", 4, sgd=True),
        _model("BertForMaskedLM", 16),
        dataclasses.replace(
            _model("BigBird", 32),
            batch_size_reason=f"from PyTorch's CPU list, the only one that has it; {_CPU_REASON}",
            devices=("cpu",),
        ),
        _model("BlenderbotForCausalLM", 4),
        _model("BlenderbotForConditionalGeneration", 16, _NOT_COPIED),
        _model("DebertaV2ForMaskedLM", 2, _NOT_IMPORTED),
        _model("DistilBertForMaskedLM", 128),
        _model("DistillGPT2", 16),
        _model("ElectraForCausalLM", 32, sgd=True),
        _model("GPT2ForSequenceClassification", 4),
        _model("GPTJForCausalLM", 1, _FAILS_UPSTREAM),
        _model("GPTJForQuestionAnswering", 1, _FAILS_UPSTREAM),
        _model("GPTNeoForCausalLM", 32, _NOT_COPIED),
        _model("GPTNeoForSequenceClassification", 32, _NOT_COPIED),
        _model("GoogleFnet", 16, _NO_FOURIER),
        _model("LayoutLMForMaskedLM", 16),
        _model("M2M100ForConditionalGeneration", 16, sgd=True),
        _model("MBartForCausalLM", 4, sgd=True),
        _model("MT5ForConditionalGeneration", 16),
        _model("MegatronBertForCausalLM", 4),
        _model("MobileBertForMaskedLM", 128),
        _model("OPTForCausalLM", 2, sgd=True),
        _model("PLBartForCausalLM", 8, sgd=True),
        _model("PegasusForCausalLM", 32, sgd=True),
        _model("RobertaForCausalLM", 16),
        _model("T5ForConditionalGeneration", 4),
        _model("T5Small", 4),
        _model("TrOCRForCausalLM", 32, sgd=True),
        _model("XGLMForCausalLM", 8, sgd=True),
        _model("XLNetLMHeadModel", 8),
        _model("YituTechConvBert", 16),
        _generator("meta-llama/Llama-3.2-1B"),
        _generator("google/gemma-2-2b", _TOO_LARGE_FOR_CPU),
        _generator("google/gemma-3-4b-it", _TOO_LARGE),
        # The prompt is 30 seconds of sound, and the decoder's first token.
        _generator("openai/whisper-tiny", length=1),
        _generator("Qwen/Qwen3-0.6B"),
        _generator("mistralai/Mistral-7B-Instruct-v0.3", _TOO_LARGE),
        _generator("openai/gpt-oss-20b", _TOO_LARGE),
    ],
    _other,
)
