"""kind: forward-overwrite"""

import torch
from torch import nn

torch.manual_seed(0)


def confidence(scores):
    with torch.no_grad():
        work = scores.float()
        torch.exp(work, out=work)  # <- overwrites
        return (work.amax(1) / work.sum(1)).mean().item()


decoder = nn.Linear(6, 11)
scores = decoder(torch.randn(4, 6))
loss = scores.logsumexp(1).mean()  # <- saves
print(round(confidence(scores), 3))
loss.backward()
