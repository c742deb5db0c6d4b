"""kind: stale-graph"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 3)
        self.warmth = nn.Parameter(torch.tensor(0.2))

    def forward(self, a, b):
        with torch.no_grad():
            self.warmth.clamp_(0.01, 1.0)  # <- overwrites
        table = self.embed(a) @ self.embed(b).T / self.warmth  # <- saves
        return F.cross_entropy(table, torch.arange(len(a)))


matcher = Matcher()
a, b = torch.randn(5, 4), torch.randn(5, 4)
(matcher(a, b) + matcher(b, a)).backward()
