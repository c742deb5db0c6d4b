"""kind: forward-overwrite"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
head = nn.Sequential(
    nn.Linear(6, 12),
    nn.ReLU(),
    nn.Dropout(0.3, True),
    nn.Linear(12, 4),
)
rows, labels = torch.randn(8, 6), torch.randint(4, (8,))
scores = head(rows)  # <- saves  # <- overwrites
F.cross_entropy(scores, labels).backward()
