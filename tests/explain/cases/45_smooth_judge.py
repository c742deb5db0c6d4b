"""kind: buffer-update"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Judge(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 4))
        self.register_buffer("probe", torch.randn(4))

    def forward(self, rows):
        with torch.no_grad():
            F.normalize(self.weight.T @ (self.weight @ self.probe), dim=0, out=self.probe)  # <- overwrites
        size = torch.mv(self.weight, self.probe).norm()  # <- saves
        return rows @ self.weight.T / size


judge = Judge()
(judge(torch.randn(5, 4)).mean() - judge(torch.randn(5, 4)).mean()).backward()
