"""Nearly halves the time that each process of a test takes to import torch and Lightning. There are about 300.

It also installs the stand-in for NCCL, if STANDIN_NCCL names a file for its reports. Each change lasts only for the
import of one public package, so none can stay in force unnoticed.
"""

import atexit
import gc
import os
import sys
import types
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder


@contextmanager
def without_collection():
    """Nothing that these imports make is garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()
            gc.enable()


@contextmanager
def without_scipy():
    """torchmetrics imports scipy.signal only to look for a function that its audio metrics use."""
    stub = types.ModuleType("scipy.signal")
    stub.hamming = None
    sys.modules.setdefault("scipy.signal", stub)
    with without_collection():
        yield
    if sys.modules["scipy.signal"] is stub:
        del sys.modules["scipy.signal"]


@contextmanager
def then_nccl():
    with without_collection():
        yield
    if "STANDIN_NCCL" in os.environ:
        sys.path.append(os.path.join(os.path.dirname(__file__), "..", ".."))
        from support import nccl

        until_exit.enter_context(nccl.installed(os.environ["STANDIN_NCCL"]))


AROUND = {
    "torch": without_collection,
    "lightning": without_collection,
    "pytorch_lightning": without_collection,
    "torchmetrics": without_scipy,
    "lightning_hetero": then_nccl,
}


class Finder:
    def find_spec(self, name, *_):
        if name in AROUND and (spec := PathFinder.find_spec(name)) and spec.origin:
            spec.loader.exec_module = AROUND[name]()(spec.loader.exec_module)
            return spec
        return None


until_exit = ExitStack()
atexit.register(until_exit.close)
sys.meta_path.insert(0, Finder())
# Triton reports whatever is still frozen at exit as a leak, in lines that bury the program's last.
atexit.register(lambda: "triton" in sys.modules and gc.unfreeze())
