"""kind: forward-overwrite"""

import torch
from torch import nn

torch.manual_seed(0)
cells = nn.ModuleList([nn.RNNCell(4, 4), nn.RNNCell(4, 4)])
state = torch.zeros(2, 3, 4)
for signal in torch.randn(5, 3, 4):
    for depth, cell in enumerate(cells):
        signal = cell(signal, state[depth])  # <- saves
        state[depth] = signal  # <- overwrites
signal.square().mean().backward()
