"""kind: forward-overwrite"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
data, answers = torch.randn(12, 4), torch.randn(12, 1)
batch = torch.empty(4, 4)
loss = 0
for picks in torch.randperm(12).split(4):
    torch.index_select(data, 0, picks, out=batch)  # <- overwrites
    guess = model(batch)  # <- saves
    loss = loss + F.mse_loss(guess, answers[picks])
loss.backward()
