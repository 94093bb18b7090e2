"""What a name stands for: a class of transformers, and where its configuration differs from that class's default."""

from __future__ import annotations

import re
from typing import Any

# Published models, written out so that they need no download.
_PUBLISHED: dict[str, tuple[str, dict[str, Any]]] = {
    # allenai/longformer-base-4096
    "AllenaiLongformerBase": (
        "LongformerForMaskedLM",
        {"vocab_size": 50265, "max_position_embeddings": 4098, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
    ),
    "BigBird": ("BigBirdForMaskedLM", {"attention_type": "block_sparse"}),
    # almanach/camembert-base
    "CamemBert": (
        "CamembertForMaskedLM",
        {"vocab_size": 32005, "max_position_embeddings": 514, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
    ),
    # distilbert/distilgpt2
    "DistillGPT2": ("GPT2LMHeadModel", {"n_layer": 6}),
    # google/fnet-base
    "GoogleFnet": ("FNetForMaskedLM", {}),
    "Reformer": ("ReformerForMaskedLM", {}),
    # google-t5/t5-small
    "T5Small": ("T5ForConditionalGeneration", {}),
    # YituTech/conv-bert-base
    "YituTechConvBert": ("ConvBertForMaskedLM", {"pad_token_id": 0}),
    "openai/whisper-tiny": ("WhisperForConditionalGeneration", {}),
    "Qwen/Qwen3-0.6B": (
        "Qwen3ForCausalLM",
        {
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 40960,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
        },
    ),
}

# The tokens in a sample, by how a name starts. These are the lengths that PyTorch's nightly uses.
_LENGTHS = {
    4096: ("Reformer",),
    2048: ("OPT",),
    1024: ("AllenaiLongformerBase", "Bart", "BigBird", "GPT2", "MBart", "PLBart", "T5"),
    512: (
        *("Albert", "Bert", "CamemBert", "Deberta", "DistillGPT2", "Electra", "GoogleFnet", "Layout"),
        *("MegatronBert", "Roberta", "XLNet", "YituTechConvBert"),
    ),
    256: ("TrOCR",),
}
_OTHER_CLASS_LENGTH = 128
_OTHER_HUB_LENGTH = 512


def _is_class_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Z]\w*(For[A-Z]\w*|Model\w*)", name))


def describe(name: str) -> dict[str, Any]:
    """The builder's arguments. With no class, the Hub's configuration names it."""
    if name in _PUBLISHED:
        class_name, settings = _PUBLISHED[name]
    elif _is_class_name(name):
        # RoBERTa's positions start after its padding token, so the default table is two short of 512 tokens.
        class_name, settings = name, {"max_position_embeddings": 514} if name.startswith("Roberta") else {}
    else:
        return {"class_name": "", "settings": {}, "length": _OTHER_HUB_LENGTH}
    length = next((length for length, starts in _LENGTHS.items() if name.startswith(starts)), _OTHER_CLASS_LENGTH)
    return {"class_name": class_name, "settings": settings, "length": length}
