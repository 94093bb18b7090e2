"""Three models that played no part in tuning speedtrap."""

import torch
from torch import nn


class Mobilenet(nn.Module):
    def __init__(self):
        super().__init__()
        import timm

        self.net = timm.create_model("mobilenetv2_050").eval()

    def forward(self, images):
        return self.net(images)

    def get_example_inputs(self):
        return (torch.randn(8, 3, 160, 160),)


class Gpt2(nn.Module):
    def __init__(self):
        super().__init__()
        import transformers

        self.net = transformers.GPT2Model(transformers.GPT2Config(n_layer=4, n_embd=384, n_head=6)).eval()

    def forward(self, tokens):
        return self.net(tokens, use_cache=False).last_hidden_state

    def get_example_inputs(self):
        return (torch.randint(0, 50000, (2, 256)),)


class Recommender(nn.Module):
    """Embeddings and a dense tower, joined by their pairwise products, as in DLRM."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100_000, 64)
        self.bottom = nn.Sequential(nn.Linear(13, 512), nn.ReLU(), nn.Linear(512, 64), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(27 * 27, 1024), nn.ReLU(), nn.Linear(1024, 1), nn.Sigmoid())

    def forward(self, dense, sparse):
        features = torch.cat([self.bottom(dense)[:, None], self.embed(sparse)], dim=1)
        return self.top((features @ features.mT).flatten(1))

    def get_example_inputs(self):
        return torch.randn(1024, 13), torch.randint(0, 100_000, (1024, 26))
