"""One of two nodes, the second of which claims to be a Mac. The first listens in on its own link."""

import os
import platform
import socket
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from support.models import Net, fitted, samples
from support.rig import Rig

NODE = int(os.environ["NODE_RANK"])
WORDS = b"words that must stay private"


def scenario(rig):
    options = {} if rig.reference else {"num_nodes": 2, "devices": 1}
    return fitted(rig.trainer("lopsided", **options), Net(), rig.loader(samples(29), 4, shuffle=True))


def readable(group):
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
        tap.bind((["first", "second"][NODE], 0))
        dist.all_gather_object([None, None], WORDS, group)
        tap.setblocking(False)
        with suppress(BlockingIOError):
            while WORDS not in tap.recv(1 << 16):
                pass
            return True
    return False


if NODE:
    platform.system = lambda: "Darwin"
expected = Rig(2, Path.cwd(), reference=True).play(scenario)
torch.testing.assert_close(Rig(2, Path.cwd()).play(scenario), expected)
by_default = readable(None)
os.environ["HETERO_ENCRYPT"] = "0"
print(f"readable by default: {by_default}, with HETERO_ENCRYPT=0: {readable(dist.new_group())}")
# Under another launcher, a rank may outlive rank 0.
time.sleep(6 * NODE)
print("matches the reference")
