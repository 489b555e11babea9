"""Gives a driver and its workers the same kind of GPU."""

import torch


class Hardware:
    """If ``kind`` is the stand-in, this installs it where it is made and where it is unpickled."""

    def __init__(self, kind):
        self.kind = kind
        if kind == "standin" and not hasattr(torch.backends, kind):
            from support import standin

            standin.install(as_a_mac=False)

    def __reduce__(self):
        return type(self), (self.kind,)
