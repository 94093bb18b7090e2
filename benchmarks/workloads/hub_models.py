"""Two pretrained models from the Hugging Face Hub, as someone who weighs an upgrade might bring them."""

import torch
from transformers import AutoModel, AutoModelForImageClassification

import speedtrap


@speedtrap.workload
def distilbert():
    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    return speedtrap.Workload(model, lambda: torch.randint(0, 30000, (2, 128)))


@speedtrap.workload
def resnet50():
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return speedtrap.Workload(model, lambda: torch.randn(2, 3, 224, 224))
