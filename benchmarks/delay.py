"""A cable with latency between two network namespaces:  python delay.py SECONDS PID PID

Each of the two processes' namespaces gets a device called "slow". It needs no kernel module but tun.
"""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress

TUNSETIFF, TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def tap(pid):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH", b"slow", TAP_WITHOUT_HEADER))
    subprocess.run(["ip", "link", "set", "slow", "netns", pid], check=True)
    return descriptor


def main():
    seconds, *pids = sys.argv[1:]
    ends, under_way = list(map(tap, pids)), deque()
    print("ready", flush=True)
    while True:
        wait = max(0.0, under_way[0][0] - time.monotonic()) if under_way else None
        for end in select.select(ends, [], [], wait)[0]:
            under_way.append((time.monotonic() + float(seconds), ends[end == ends[0]], os.read(end, 1 << 16)))
        while under_way and under_way[0][0] <= time.monotonic():
            _, end, frame = under_way.popleft()
            # A device that is not up yet refuses frames.
            with suppress(OSError):
                os.write(end, frame)


if __name__ == "__main__":
    main()
