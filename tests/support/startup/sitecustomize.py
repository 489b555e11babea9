"""Nearly halves the time that each process of a test takes to import torch and Lightning. There are about 200.

It also installs the stand-in for NCCL, if STANDIN_NCCL names a file for its reports.
"""

import atexit
import gc
import os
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
        elif name == "lightning_hetero.lightning.run.run":
            if sys.modules.get("scipy.signal") is unused:
                del sys.modules["scipy.signal"]
            if "STANDIN_NCCL" in os.environ:
                sys.path.append(os.path.join(os.path.dirname(__file__), "..", ".."))
                from support import nccl

                self.nccl = nccl.installed(os.environ["STANDIN_NCCL"])
                self.nccl.__enter__()
            gc.freeze()
            gc.enable()
            # Triton reports whatever is still frozen at exit as a leak, in lines that bury the program's last.
            atexit.register(lambda: "triton" in sys.modules and gc.unfreeze())


unused = types.ModuleType("scipy.signal")
unused.hamming = None
sys.meta_path.insert(0, Hurry())
