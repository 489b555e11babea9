"""The control plane. `docs/architecture.md` describes it.

Agents run this code in a process that has not imported torch, and Ray actors get it by value. So it imports only the
standard library, psutil, and the modules of `base` that do the same. `certificates` and `versions` are for the ranks,
and only a shared run imports `discovery`.
"""
