"""Stale graphs, carried state, and the second backward through a freed graph."""

import copy

import pytest
import torch
import torch.nn.functional as F
from explain_support import check, marked, run
from torch import nn

either_error = pytest.mark.parametrize("retain", [True, False], ids=["overwritten", "freed"])


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def sgd(*modules):
    return torch.optim.SGD(nn.ModuleList(modules).parameters(), 0.1)


def carried_finding(program, retain, carrier):
    findings, error = run(program)
    assert ("modified by an inplace" if retain else "a second time") in str(error)
    assert findings[0].kind == "carried-state", findings[0]
    assert carrier in str(findings[0]).partition("carried at:")[2].splitlines()[1], findings[0]
    return findings[0]


@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"])
@pytest.mark.parametrize("foreach", [True, False])
def test_gan_that_steps_the_critic_too_early(optimizer, foreach):
    def program():
        generator, critic = mlp(), mlp()
        opt = getattr(torch.optim, optimizer)(critic.parameters(), 0.1, foreach=foreach)
        for noise in torch.randn(2, 3, 4):
            fake = generator(noise)
            generator_loss = -critic(fake).mean()  # <- saves
            critic(fake.detach()).mean().backward()
            opt.step()  # <- overwrites
            generator_loss.backward()

    assert "optim" in str(check(program, "stale-graph", tensor="parameter `critic.2.weight`")).split("in library")[1]


def test_zeroing_a_gradient_that_the_graph_saved():
    def program():
        weight = nn.Parameter(torch.ones(3))
        weight.sum().backward()
        penalty = (weight * weight.grad).sum()  # <- saves
        torch.optim.SGD([weight], 0.1).zero_grad(set_to_none=False)  # <- overwrites
        penalty.backward()

    (finding,), _ = run(program)
    assert (finding.saved_at, finding.overwritten_at) == (marked(program, "saves"), marked(program, "overwrites"))


@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "AdamW"])
def test_late_step_names_the_optimizers_own_line(optimizer):
    def program():
        net = mlp()
        opt = getattr(torch.optim, optimizer)(net.parameters(), 0.1)
        for _ in range(3):
            loss = net(torch.randn(3, 4)).sum()  # <- saves
            loss.backward(retain_graph=True)
            opt.step()  # <- overwrites
        loss.backward()

    assert " param." in str(check(program, "stale-graph")).split("in library")[1]


def test_load_state_dict():
    def program():
        net = mlp()
        loss = net(torch.randn(3, 4)).sum()  # <- saves
        net.load_state_dict(mlp().state_dict())  # <- overwrites
        loss.backward()

    assert "param.copy_(" in str(check(program, "stale-graph", tensor="parameter `net.2.weight`"))


def test_moving_average_of_a_frozen_teacher():
    def program():
        student = mlp()
        teacher = copy.deepcopy(student).requires_grad_(False)
        loss = teacher(student(torch.randn(3, 4))).sum()  # <- saves
        for name, average in teacher.state_dict().items():
            average.lerp_(student.state_dict()[name], 0.1)  # <- overwrites
        loss.backward()

    check(program, "stale-graph", tensor="parameter `teacher.2.weight`")


def test_hand_written_update_of_a_plain_leaf():
    def program():
        weight = torch.randn(4, requires_grad=True)
        loss = weight.square().sum()  # <- saves
        for _ in range(2):
            loss.backward(retain_graph=True)
            with torch.no_grad():
                weight -= 0.1 * weight.grad  # <- overwrites

    check(program, "stale-graph", tensor="`weight`")


def test_graph_from_long_ago():
    def program():
        net = mlp()
        opt, x = sgd(net), torch.randn(3, 4)
        first = net(x).sum()  # <- saves
        for _ in range(100):
            net(x).mean().backward()
            opt.step()  # <- overwrites
        first.backward()

    check(program, "stale-graph")


def test_shared_trunk_in_a_loop_is_not_carried_state():
    def program():
        trunk, heads = mlp(), [mlp(), mlp()]
        opt = sgd(trunk, *heads)
        for x in torch.randn(2, 3, 4):
            features = trunk(x)  # <- saves
            for head in heads:
                head(features).sum().backward(retain_graph=True)
                opt.step()  # <- overwrites

    assert "`features.detach()`" in check(program, "stale-graph", cure="would stop `trunk.0.bias`").cure


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.state = nn.LSTM(4, 4), None

    def forward(self, x, state):
        out, state = self.lstm(x, state)
        return out.sum(), state

    def remember(self, x):
        loss, state = self(x, self.state)
        self.last_loss = loss
        self.state = state
        return loss


@either_error
def test_lstm_state_passed_through_the_loop(retain):
    def program():
        model, hidden = Recurrent(), None
        opt = sgd(model)
        for x in torch.randn(3, 2, 1, 4):
            loss, hidden = model(x, hidden)
            loss.backward(retain_graph=retain)
            opt.step()

    finding = carried_finding(program, retain, "loss, hidden = model(x, hidden)")
    assert "`hidden = tuple(part.detach() for part in hidden)`" in finding.cure


@either_error
def test_lstm_state_kept_on_the_module(retain):
    def program():
        model = Recurrent()
        opt = sgd(model)
        for x in torch.randn(3, 2, 1, 4):
            model.remember(x).backward(retain_graph=retain)
            opt.step()

    carried_finding(program, retain, "self.state = state")


@either_error
def test_state_returned_by_a_step_function(retain):
    cell = nn.LSTMCell(4, 4)
    opt = sgd(cell)

    def step(x, h, c):
        h, c = cell(x, (h, c))
        h.sum().backward(retain_graph=retain)
        opt.step()
        return h, c

    def program():
        h = c = torch.zeros(1, 4)
        for x in torch.randn(3, 1, 4):
            h, c = step(x, h, c)

    cure = carried_finding(program, retain, "h, c = step(x, h, c)").cure
    assert "`h = h.detach()`" in cure
    assert "`c = c.detach()`" in cure


@either_error
@pytest.mark.parametrize("clone", [True, False])
def test_previous_output_as_a_target(retain, clone):
    def program():
        net, previous = mlp(), torch.zeros(3, 4)
        opt = sgd(net)
        for x in torch.randn(3, 3, 4):
            out = net(x)
            F.mse_loss(out, previous).backward(retain_graph=retain)
            opt.step()
            previous = out
            if clone:
                previous = 1 * out.clone()

    finding = carried_finding(program, retain, "previous = 1 * out.clone()" if clone else "previous = out")
    assert "`previous = previous.detach()`" in finding.cure


@either_error
def test_list_of_losses_that_is_never_emptied(retain):
    def program():
        net, losses = mlp(), []
        opt = sgd(net)
        for x in torch.randn(3, 3, 4):
            loss = net(x).square().mean()
            losses.append(loss)
            torch.stack(losses).sum().backward(retain_graph=retain)
            opt.step()

    assert "in `losses`" in carried_finding(program, retain, "losses.append(loss)").cure


@either_error
def test_memory_bank_written_with_history(retain):
    def program():
        net, bank = mlp(), torch.zeros(3, 4)
        opt = sgd(net)
        for slot, x in enumerate(torch.randn(3, 4)):
            code = net(x)
            loss = (bank.clone() @ code).sum()
            bank[slot] = code
            loss.backward(retain_graph=retain)
            opt.step()

    assert "`bank = bank.detach()`" in carried_finding(program, retain, "bank[slot] = code").cure


@either_error
def test_moving_average_buffer_with_history(retain):
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.mean = mlp(), nn.Buffer(torch.zeros(4))

        def forward(self, x):
            y = self.net(x)
            self.mean.mul_(0.9).add_(y.mean(0), alpha=0.1)
            return y - self.mean

    def program():
        model = Centre()
        opt = sgd(model)
        for x in torch.randn(3, 3, 4):
            model(x).square().sum().backward(retain_graph=retain)
            opt.step()

    assert "`self.mean = self.mean.detach()`" in carried_finding(program, retain, "self.mean.mul_").cure


@either_error
def test_iterations_written_out_one_by_one(retain):
    model = Recurrent()
    opt = sgd(model)

    def step():
        loss = model.remember(torch.randn(2, 1, 4))
        loss.backward(retain_graph=retain)
        opt.step()

    def program():
        step()
        step()

    carried_finding(program, retain, "self.state = state")


def test_state_that_no_backward_has_passed_through_yet():
    def program():
        net, state = mlp(), torch.zeros(1, 4)
        opt = sgd(net)
        for x in torch.randn(3, 1, 4):
            loss = net(x + state).sum()
            state = net(x)  # <- saves  # <- carries
            loss.backward()
            opt.step()  # <- overwrites

    check(program, "carried-state")


def test_sum_for_one_final_backward_is_not_carried_state():
    def program():
        net, probe, batch, total = mlp(), mlp(), torch.empty(3, 4), 0
        for _ in range(3):
            batch.normal_()  # <- overwrites
            total = total + net(batch).sum()  # <- saves
            probe(batch).sum().backward()
        total.backward()

    check(program, "forward-overwrite")


def test_detach_that_would_freeze_a_learned_initial_state():
    def program():
        cell, start = nn.GRUCell(4, 4), nn.Parameter(torch.zeros(1, 4))
        opt, state = sgd(cell), start
        for x in torch.randn(3, 1, 4):
            state = cell(x, state)  # <- saves  # <- carries
            state.sum().backward(retain_graph=True)
            opt.step()  # <- overwrites

    check(program, "carried-state", cure="would stop `start` from learning")


def test_second_backward_names_the_first_and_the_shared_part():
    def program():
        generator, critic = mlp(), mlp()
        for noise in torch.randn(2, 3, 4):
            fake = generator(noise)  # <- saves
            critic(fake).mean().backward()  # <- overwrites
            (-critic(fake).mean()).backward()

    report = str(check(program, "stale-graph", tensor="`fake`", cure="would stop `generator.0.bias`"))
    assert "freed by:" in report


def test_second_backward_through_something_made_before_the_loop():
    def program():
        raw = torch.randn(4, requires_grad=True)
        scale = raw.exp()  # <- saves
        for x in torch.randn(2, 4):
            (scale * x).sum().backward()  # <- overwrites

    check(program, "stale-graph", cure="again for each backward")


def test_backward_that_kept_or_skipped_the_part_is_not_blamed():
    def program():
        x, head = torch.randn(4, requires_grad=True), nn.Linear(4, 1)
        shared = x.tanh()  # <- saves
        shared.sum().backward(retain_graph=True)
        torch.autograd.grad(head(shared).sum(), head.weight)
        torch.autograd.grad(shared.mean(), x)  # <- overwrites
        shared.sum().backward()

    check(program, "stale-graph")


def test_graph_freed_before_explain_is_admitted():
    loss = torch.randn(4, requires_grad=True).tanh().sum()
    loss.backward()
    findings, error = run(loss.backward)
    assert findings[0].overwritten_at is None
    assert "cannot tell" in str(error)
