"""kind: buffer-update"""

import torch
from torch import nn

torch.manual_seed(0)


class Contrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(5, 4)
        self.register_buffer("others", torch.randn(12, 4))

    def forward(self, rows):
        codes = self.embed(rows)
        likeness = codes @ self.others.T  # <- saves
        self.others[: len(rows)] = codes.detach()  # <- overwrites
        return likeness.logsumexp(1).mean()


model = Contrast()
model(torch.randn(3, 5)).backward()
