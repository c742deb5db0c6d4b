"""kind: carried-state"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
advance, predict = nn.Linear(5 + 7, 7), nn.Linear(7, 5)
opt = torch.optim.SGD([*advance.parameters(), *predict.parameters()], 0.1)
memory = torch.zeros(1, 7)
for word in torch.randint(5, (3, 4)):
    loss = 0
    for letter in word.split(1):
        memory = advance(torch.cat([F.one_hot(letter, 5), memory], 1))  # <- saves
        loss = loss + F.cross_entropy(predict(memory), letter)
    opt.zero_grad()
    loss.backward(retain_graph=True)
    opt.step()  # <- overwrites
