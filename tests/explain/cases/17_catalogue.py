"""kind: forward-overwrite"""

import torch
from torch import nn

torch.manual_seed(0)
items = nn.Embedding(12, 4, max_norm=1.0)
taste = nn.Parameter(torch.randn(3, 4))
everything = taste @ items.weight.T  # <- saves
liked = items(torch.tensor([2, 5, 7]))  # <- overwrites
loss = everything.logsumexp(1) - (taste * liked).sum(1)
loss.mean().backward()
