"""kind: forward-overwrite"""

import torch

torch.manual_seed(0)
rate = torch.tensor(0.4, requires_grad=True)
series = torch.zeros(6)
series[0] = 0.1
for t in range(5):
    following = rate * series[t] + 0.1  # <- saves
    series[t + 1] = following  # <- overwrites
(series - torch.rand(6)).square().sum().backward()
