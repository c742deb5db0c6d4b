"""kind: forward-overwrite"""

import torch
from torch import nn

torch.manual_seed(0)
gater = nn.Linear(4, 3)
clips = torch.randn(5, 3, 7)
opening = torch.sigmoid(gater(torch.randn(5, 4)))  # <- saves
opening.unsqueeze_(2)  # <- overwrites
(clips * opening).square().mean().backward()
