"""Local steps in one process, written without the package's code: the algorithm that real ranks must match."""

import copy

import torch
from torch.nn.utils import parameters_to_vector

FRAGMENTS = 4


def fragment_numbers(model):
    """Each element's fragment. The fragments' borders are the ends of rows that are nearest to the quarters."""
    total, before, numbers = sum(each.numel() for each in model.parameters() if each.requires_grad), 0, []
    for parameter in trained(model):
        row = parameter.numel() // len(parameter)
        ends = torch.tensor([round((total * n / FRAGMENTS - before) / row) for n in range(1, FRAGMENTS)])
        numbers.append((torch.arange(len(parameter))[:, None] >= ends).sum(1).repeat_interleave(row))
        before += parameter.numel()
    return torch.cat(numbers)


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


class Simulation:
    """Replicas of ``model``, each with an optimizer and perhaps a scheduler from ``configure(replica)``.

    Args:
        overlaps: Whether fragments take turns and arrive late. Otherwise all are exchanged at the end of a round.
    """

    def __init__(self, model, configure, size, length, decay, gain, overlaps=True, rate=1.0):
        self.replicas = [copy.deepcopy(model) for _ in range(size)]
        self.configure, self.optimizers = configure, [configure(each) for each in self.replicas]
        self.length, self.decay, self.gain, self.overlaps, self.rate = length, decay, gain, overlaps, rate
        self.fragments, self.anchor = fragment_numbers(model), self._vector(model)
        self.velocity, self.counts = torch.zeros_like(self.anchor), torch.zeros(size, FRAGMENTS, dtype=torch.float64)
        self.steps, self.pending, self.is_connected = 0, None, True

    def step(self, losses):
        """``losses`` has for each replica a function of it, which returns a loss and its weight, or else None."""
        for rank, (replica, (optimizer, *schedulers), loss) in enumerate(
            zip(self.replicas, self.optimizers, losses, strict=True)
        ):
            optimizer.zero_grad()
            if loss:
                value, weight = loss(replica)
                value.backward()
                self.counts[rank] += weight
            for each in (optimizer, *schedulers):
                each.step()
        self.steps += 1
        position = (self.steps - 1) % self.length + 1
        due = [
            n
            for n in range(FRAGMENTS)
            if position - 1 < (n + 1 if self.overlaps else FRAGMENTS) * self.length / FRAGMENTS <= position
        ]
        if due:
            self._arrive()
        if due and self.is_connected:
            mask = torch.isin(self.fragments, torch.tensor(due))
            self.pending = (mask, *self._changes())
            self.counts[:, due] = 0
        if not self.overlaps:
            self._arrive()

    def average(self):
        """Bring the replicas together, and return one of them."""
        self._arrive()
        _, mean = self._changes()
        for replica in self.replicas:
            self._set(replica, self.anchor + mean)
        self.counts, self.is_connected = torch.zeros_like(self.counts), True
        return self.replicas[0]

    def lose(self, rank):
        """The fragment in flight still arrives, but no other is sent before `average`."""
        others = [each for each in range(len(self.replicas)) if each != rank]
        del self.replicas[rank], self.optimizers[rank]
        mask, changes, mean = self.pending
        self.pending, self.counts, self.is_connected = (mask, changes[others], mean), self.counts[others], False

    def add(self):
        self.replicas.append(copy.deepcopy(self.average()))
        self.optimizers.append(self.configure(self.replicas[-1]))
        self.counts = torch.zeros(len(self.replicas), FRAGMENTS, dtype=torch.float64)

    def _changes(self):
        changes = torch.stack([self._vector(each) - self.anchor for each in self.replicas])
        weights = (self.counts + 1e-12) / (self.counts + 1e-12).sum(0)
        return changes, (changes * weights.to(changes.dtype)[:, self.fragments]).sum(0)

    def _arrive(self):
        if self.pending:
            (mask, changes, mean), self.pending = self.pending, None
            self.velocity = torch.where(mask, self.decay * self.velocity + mean, self.velocity)
            update = self.rate * (mean + self.gain * self.velocity)
            self.anchor = self.anchor + mask * update
            for replica, own in zip(self.replicas, changes, strict=True):
                self._set(replica, self._vector(replica) + mask * (update - own))

    def _vector(self, model):
        return parameters_to_vector(trained(model)).detach()

    @torch.no_grad()
    def _set(self, model, vector):
        for parameter, values in zip(trained(model), vector.split([p.numel() for p in trained(model)]), strict=True):
            parameter.copy_(values.view_as(parameter))
