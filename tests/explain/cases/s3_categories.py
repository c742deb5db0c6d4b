"""kind: stale-graph"""

import torch
from torch import nn

torch.manual_seed(0)


def doubt(shares):
    return -(shares * shares.log()).sum(-1).mean()


maker = nn.ConvTranspose2d(3, 1, 4)
judge = nn.Sequential(nn.Conv2d(1, 4, 3), nn.LeakyReLU(0.2, True), nn.Conv2d(4, 5, 2), nn.Flatten(), nn.Softmax(1))
maker_opt = torch.optim.SGD(maker.parameters(), 0.1)
judge_opt = torch.optim.SGD(judge.parameters(), 0.1)
noise, real = torch.randn(6, 3, 1, 1), torch.randn(6, 1, 4, 4)
opinion = judge(maker(noise))  # <- saves
(doubt(judge(real)) - doubt(opinion)).backward(retain_graph=True)
judge_opt.step()  # <- overwrites
judge.requires_grad_(False)
maker_opt.zero_grad()
(doubt(opinion) - doubt(opinion.mean(0))).backward()
maker_opt.step()
