from __future__ import annotations

from dataclasses import replace

from speedtrap.core.suite import Entry, Suite
from speedtrap.suites.common.allowances import for_mixed_training

ALLOWANCES = (
    for_mixed_training(0.04, "inception_v3", "mobilenetv3_large_100"),
    for_mixed_training(0.08, "deit_base_distilled_patch16_224", "vit_base_patch16_siglip_256"),
    for_mixed_training(0.16, "beit_base_patch16_224"),
)

_ARCHITECTURES = {"ViT-B-16-SigLIP-i18n-256": "vit_base_patch16_siglip_256.webli_i18n"}
_CPU_REASON = "on the CPU, few enough for a step to take seconds on two cores"
_LISTED = f"what PyTorch's nightly runs on a GPU; {_CPU_REASON}"


def _model(name: str, batch_size: int, cpu_batch_size: int, *, sgd: bool = False) -> Entry:
    return Entry(
        name,
        "speedtrap.suites.timm_models.models:build",
        {"name": name, "architecture": _ARCHITECTURES.get(name, name), "sgd": sgd},
        batch_size=batch_size,
        cpu_batch_size=cpu_batch_size,
        batch_size_reason=_LISTED,
        imports=("timm", "timm.data"),
        setup_check="speedtrap.suites.timm_models.models:check_setup",
    )


def _other(name: str) -> Entry:
    reason = f"a modest size for a model whose needs are unknown; {_CPU_REASON}"
    return replace(_model(name, 32, 4), batch_size_reason=reason)


SUITE = Suite(
    "timm_models",
    "image models from timm; any other by its timm name",
    [
        _model("adv_inception_v3", 128, 8, sgd=True),
        _model("beit_base_patch16_224", 64, 4),
        _model("convnextv2_nano.fcmae_ft_in22k_in1k", 128, 8),
        _model("deit_base_distilled_patch16_224", 64, 4),
        _model("deit_tiny_patch16_224.fb_in1k", 128, 8),
        _model("dm_nfnet_f0", 128, 4),
        _model("ghostnet_100", 512, 8, sgd=True),
        _model("inception_v3", 128, 8),
        _model("mobilenetv2_100", 128, 8),
        _model("mobilenetv3_large_100", 512, 8),
        _model("mobilevit_s", 64, 8),
        _model("nfnet_l0", 128, 8),
        _model("repvgg_a2", 128, 8),
        _model("swin_base_patch4_window7_224", 64, 4),
        _model("tf_efficientnet_b0", 128, 8, sgd=True),
        _model("visformer_small", 128, 8),
        _model("vit_base_patch14_dinov2.lvd142m", 128, 2),
        _model("vit_base_patch16_siglip_256", 128, 4),
        # Only PyTorch's CPU list has it, under OpenCLIP's name for these weights.
        replace(
            _model("ViT-B-16-SigLIP-i18n-256", 128, 4),
            batch_size_reason=f"as for vit_base_patch16_siglip_256, the same architecture; {_CPU_REASON}",
            devices=("cpu",),
        ),
    ],
    _other,
)
