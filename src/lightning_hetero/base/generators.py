"""Random generators that users keep as attributes of a model, a dataset or a sampler."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch


def is_generator(value: Any) -> bool:
    return (
        isinstance(value, torch.Generator | np.random.RandomState | np.random.Generator) or type(value) is random.Random
    )


class GeneratorState(NamedTuple):
    """The state of a random generator. It is restored in place, since several objects may hold one generator."""

    state: Any

    @classmethod
    def of(cls, generator: Any) -> "GeneratorState":
        if isinstance(generator, np.random.Generator):
            return cls(generator.bit_generator.state)
        return cls(generator.getstate() if isinstance(generator, random.Random) else generator.get_state())

    def put_into(self, generator: Any) -> None:
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = self.state
        elif isinstance(generator, random.Random):
            generator.setstate(self.state)
        else:
            generator.set_state(self.state.cpu() if isinstance(self.state, torch.Tensor) else self.state)
