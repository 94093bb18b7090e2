from __future__ import annotations

import dataclasses

from speedtrap.core.suite import Entry, Skip, Suite
from speedtrap.core.workload import Tolerance
from speedtrap.suites.common.allowances import LOW_PRECISION, Allowance

_ROUNDING = Tolerance(0.01, "PyTorch's nightly allows this much for the model in 16 bits")
_SENSITIVE = Tolerance(0.08, "PyTorch's nightly allows this much for the model in float16, amp and GPU training")
_SENSITIVE_MODELS = ("shufflenet_v2_x1_0", "soft_actor_critic", "squeezenet1_1", "tacotron2", "yolov3")
_MASKS = "its output holds masks, in which rounding flips the pixels that lie on the threshold"
ALLOWANCES = (
    Allowance(_ROUNDING, ("doctr_reco_predictor", "drq"), dtypes=LOW_PRECISION),
    Allowance(_ROUNDING, ("phlippe_resnet",), dtypes=("amp", "float16")),
    Allowance(_SENSITIVE, _SENSITIVE_MODELS, dtypes=("amp", "float16")),
    Allowance(_SENSITIVE, _SENSITIVE_MODELS, devices=("cuda", "xpu"), modes=("training",)),
    Allowance(Tolerance(0.01, _MASKS), ("detectron2_maskrcnn_r_101_fpn", "detectron2_maskrcnn_r_50_c4")),
    Allowance(Tolerance(0.01, _MASKS), ("vision_maskrcnn",)),
    Allowance(Tolerance(0.05, _MASKS), ("sam", "sam_fast")),
)

# The checkout would let their batch size be changed, and PyTorch's nightly never does.
FIXED_BATCH_SIZE = ("demucs",)

_EXPORTING = ("aot_inductor", "aot_inductor_freezing")
_FREEZING = (
    *("freezing", "freezing_cudagraphs", "freeze_autotune_cudagraphs"),
    *(f"{name}_freezing" for name in ("dynamic", "cpp_wrapper", "max_autotune", "aot_inductor")),
)


def _left_out(why: str, *, devices: tuple[str, ...] = (), modes: tuple[str, ...] = ()) -> Skip:
    return Skip(f"PyTorch's nightly leaves it out: {why}", devices=devices, modes=modes)


_IN_HUGGINGFACE = _left_out("the suite huggingface covers transformers")
_IN_TIMM = _left_out("the suite timm_models covers timm")
_BROKEN = _left_out("it fails there without a compiler")
_SLOW_ON_CPU = _left_out("it times out on the CPU", devices=("cpu",))
_NOT_ON_CPU = _left_out("it does not pass on the CPU", devices=("cpu",))
_NOT_TRAINED = _left_out("it only runs inference with it", modes=("training",))
_NOT_ON_XPU = _left_out("detectron2 is not run on XPU", devices=("xpu",))
_NEEDS_CUDA = Skip("it needs CUDA", devices=("cpu",))
_NEEDS_GPUS = Skip("it needs a process for each of several GPUs")
_CONTROL_FLOW = Skip("it branches on its data, which export cannot capture", configs=_EXPORTING)
_NO_EXPORT = Skip("PyTorch's nightly lists it as one that export does not support", configs=_EXPORTING)
_ONLY_AMP = Skip("it does not run cast to 16 bits; use --dtype amp", dtypes=("bfloat16", "float16"))
_NO_BFLOAT16 = Skip("it does not run in bfloat16; use --dtype float16", dtypes=("bfloat16",))
_FOLDING = Skip(
    "PyTorch's nightly leaves it out: folding its batch norms changes its output too much",
    devices=("cuda",),
    configs=_FREEZING,
)

_OWN_SIZE = "the checkout's own for the mode and the GPU, as in PyTorch's nightly"


def _model(name: str, *skips: Skip, sgd: bool = False, **batch_sizes: int) -> Entry:
    """`training=` and `inference=` give a batch size in place of the checkout's."""
    changed = "".join(f"; {size} for {mode}, to save memory" for mode, size in batch_sizes.items())
    return Entry(
        name,
        "speedtrap.suites.torchbench.models:build",
        {"name": name, "batch_sizes": batch_sizes, "sgd": sgd},
        batch_size_reason=_OWN_SIZE + changed,
        skips=skips,
        imports=("torchvision",),
        setup_check="speedtrap.suites.torchbench.checkout:find",
    )


def _classifier(name: str, *skips: Skip, sgd: bool = False, **batch_sizes: int) -> Entry:
    entry = _model(name, *skips, sgd=sgd, **batch_sizes)
    reason = f"{entry.batch_size_reason}; on the CPU, few enough for a step to take seconds on two cores"
    return dataclasses.replace(entry, cpu_batch_size=4, batch_size_reason=reason)


def _untrainable(name: str, *skips: Skip) -> Entry:
    """The checkout has no training for it."""
    return dataclasses.replace(_model(name, *skips), modes=("inference",))


_DETECTRON2 = (
    *(f"fasterrcnn_r_{depth}_{neck}" for depth in (101, 50) for neck in ("c4", "dc5", "fpn")),
    *("maskrcnn_r_101_c4", "maskrcnn_r_101_fpn", "maskrcnn_r_50_fpn"),
)
_TRANSFORMERS = (
    *("Albert", "Bart", "Bert", "Bert_large", "BigBird", "DistilBert", "GPT2", "GPT2_large", "Longformer"),
    *("Reformer", "Roberta_base", "T5", "T5_base", "T5_generate", "T5_large", "Whisper", "distil_whisper"),
)
_TIMM = ("efficientnet", "nfnet", "regnet", "resnest", "vision_transformer", "vision_transformer_large", "vovnet")

SUITE = Suite(
    "torchbench",
    "models from your checkout of TorchBench",
    [
        _model("BERT_pytorch", sgd=True),
        _model("Background_Matting"),
        _model("LearningToPaint", sgd=True),
        _model("Super_SloMo", _ONLY_AMP),
        _classifier("alexnet", sgd=True),
        *(_model(f"basic_gnn_{layer}") for layer in ("edgecnn", "gcn", "gin", "sage")),
        _model("cm3leon_generate", _NEEDS_CUDA, _NOT_TRAINED, _CONTROL_FLOW),
        _model("dcgan", sgd=True),
        _model("demucs", sgd=True, training=4),
        _classifier("densenet121", sgd=True, training=4),
        *(_model(f"detectron2_{variant}", _NOT_TRAINED, _NOT_ON_XPU) for variant in _DETECTRON2),
        _model("detectron2_fcos_r_50_fpn", _NOT_TRAINED, _ONLY_AMP, _CONTROL_FLOW),
        _model("detectron2_maskrcnn", _left_out("it runs out of 40 GB")),
        _model("detectron2_maskrcnn_r_50_c4"),
        _model("dlrm", sgd=True, training=1024),
        _untrainable("doctr_det_predictor", _ONLY_AMP, _NO_EXPORT),
        _untrainable("doctr_reco_predictor", _ONLY_AMP, _NO_EXPORT),
        _model("drq", _NO_EXPORT),
        _model("fastNLP_Bert", _CONTROL_FLOW, sgd=True),
        _model("functorch_dp_cifar10"),
        _model("functorch_maml_omniglot"),
        *(_model(f"hf_{model}", _IN_HUGGINGFACE) for model in _TRANSFORMERS),
        _model("hf_clip", _BROKEN),
        _model("lennard_jones"),
        _untrainable("llama", _NO_EXPORT),
        _model("llama_v2_7b_16h", _NEEDS_CUDA, _NOT_TRAINED),
        _untrainable("llava", _NOT_ON_CPU),
        _model("maml", _NOT_TRAINED),
        _model("maml_omniglot"),
        _model("microbench_unbacked_tolist_sum"),
        _classifier("mnasnet1_0", _FOLDING),
        _classifier("mobilenet_v2", sgd=True),
        _classifier("mobilenet_v2_quantized_qat"),
        _classifier("mobilenet_v3_large"),
        _model("moco", _NEEDS_CUDA, _FOLDING),
        _model("modded_nanogpt", _left_out("it has never worked there")),
        _untrainable("moondream"),
        _model("nanogpt", _SLOW_ON_CPU),
        _model("nvidia_deeprecommender"),
        _model("opacus_cifar10", _CONTROL_FLOW),
        _model("phlippe_densenet", sgd=True),
        _model("phlippe_resnet", sgd=True),
        _untrainable("pyhpc_equation_of_state"),
        _untrainable("pyhpc_isoneutral_mixing"),
        _untrainable("pyhpc_turbulent_kinetic_energy", _ONLY_AMP),
        _model("pytorch_CycleGAN_and_pix2pix", _BROKEN),
        _model("pytorch_stargan", sgd=True),
        _model("pytorch_unet"),
        _classifier("resnet152"),
        _classifier("resnet18", sgd=True),
        _classifier("resnet50"),
        _classifier("resnet50_quantized_qat"),
        _classifier("resnext50_32x4d"),
        _untrainable("sam", _SLOW_ON_CPU),
        _untrainable("sam_fast", _NEEDS_CUDA, _NO_EXPORT),
        _classifier("shufflenet_v2_x1_0", _FOLDING, sgd=True),
        _untrainable("simple_gpt", _NEEDS_GPUS),
        _untrainable("simple_gpt_tp_manual", _NEEDS_GPUS),
        _model("soft_actor_critic", _NO_EXPORT),
        _model("speech_transformer", _CONTROL_FLOW, sgd=True),
        _classifier("squeezenet1_1", sgd=True),
        _model("stable_diffusion_text_encoder", _left_out("see pytorch/pytorch#167895"), sgd=True),
        _model("stable_diffusion_unet", _left_out("see pytorch/pytorch#167895")),
        _model("tacotron2", _left_out("it times out")),
        _model("timm_efficientdet", _IN_TIMM, _NO_EXPORT, training=1, inference=32),
        *(_model(f"timm_{model}", _IN_TIMM) for model in _TIMM),
        _model("torch_multimodal_clip"),
        _model("torchrec_dlrm", _NEEDS_CUDA),
        _model("tts_angular", _ONLY_AMP),
        _classifier("vgg16", sgd=True),
        _model("vision_maskrcnn", _NO_BFLOAT16, _NO_EXPORT),
        _model("yolov3", training=8),
    ],
    _model,
)
