"""kind: forward-overwrite"""

import torch
from torch import nn

torch.manual_seed(0)
table, readout = nn.Embedding(20, 6), nn.Linear(6, 1)
words = torch.randint(2, 20, (4, 7))
summary = table(words).mean(1)  # <- saves
words[:, 0] = 1  # <- overwrites
story = readout(table(words))
(summary.square().mean() + story.square().mean()).backward()
