"""Nearly halves the time that each process of a test takes to import torch and Lightning. There are about 200."""

import gc
import sys
import types


class Hurry:
    def find_spec(self, name, *_):
        if name == "torch":
            # Nothing that the imports make is garbage.
            gc.disable()
        elif name == "torchmetrics":
            # It imports this only to look for a function that its audio metrics use.
            sys.modules.setdefault("scipy.signal", unused)
        elif name == "lightning_hetero.run.parts":
            if sys.modules.get("scipy.signal") is unused:
                del sys.modules["scipy.signal"]
            gc.freeze()
            gc.enable()


unused = types.ModuleType("scipy.signal")
unused.hamming = None
sys.meta_path.insert(0, Hurry())
