"""A model whose hooks keep state in every kind of place that neither a checkpoint nor an attribute holds."""

import copy
from dataclasses import dataclass

import torch

from support.models import Net

STEPS, EASY, HARD = 0, [1], [5]


@dataclass(slots=True)
class Counter:
    steps: int = 0


class Shadow:
    def __init__(self, model):
        self.weight = model.layers[0].weight
        self.average = self.weight.detach().clone()

    def update(self):
        self.average.lerp_(self.weight.detach(), 0.1)


def hidden_state():
    """Return the model, and a function that returns its state after a fit."""
    history, sums, pending = [], [torch.zeros(())], {3: 1, 99: 1}

    class Hiding(Net):
        steps, shadow = 0, None

        def __init__(self):
            super().__init__()
            self.counter, self.copies = Counter(), [Counter()]
            self.register_buffer("queue", torch.zeros(0))

        def setup(self, stage):
            global STEPS, WEIGHTS
            STEPS, WEIGHTS = 0, EASY
            globals().pop("LATE", None)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, 0.9)
            self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15)
            return optimizer

        def training_step(self, batch):
            scale = STEPS + Hiding.steps + self.counter.steps + len(history) + len(self.copies) + float(sums[0])
            return self.loss(batch) * (1 + scale / 50)

        def on_train_batch_end(self, *_):
            global STEPS, WEIGHTS, LATE
            pending.pop(self.global_step, None)
            STEPS, Hiding.steps, self.counter.steps = STEPS + 1, Hiding.steps + 1, self.counter.steps + 1
            history.append(self.global_step)
            sums[0] += 1
            self.schedule.step()
            self.queue = torch.cat([self.queue, self.queue.new_ones(1)])
            if self.global_step == 4:
                self.shadow, self.best = Shadow(self), copy.deepcopy(self.layers[0])
                WEIGHTS, LATE = HARD, 3
                self.copies.append(Counter(7))
                self.trainer.gradient_clip_val, self.trainer.fit_loop.max_epochs = 0.5, 3
            if self.shadow:
                self.shadow.update()

    model = Hiding()
    return model, lambda: (
        history,
        model.shadow.average.cpu(),
        model.copies[-1].steps,
        EASY,
        WEIGHTS,
        LATE,
        list(pending),
    )
