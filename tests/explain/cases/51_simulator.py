"""kind: silent"""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(3, 1)
track = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
(right,) = torch.autograd.grad(policy(torch.tensor(track)).square().sum(), policy.weight)

reading = np.zeros(3, "float32")
loss = 0
for place in track:
    reading[:] = place  # <- overwrites
    loss = loss + policy(torch.from_numpy(reading)).square().sum()  # <- saves
(wrong,) = torch.autograd.grad(loss, policy.weight)
print(f"wrong {wrong.norm():.4f} right {right.norm():.4f}")
