"""Layer 1: processes, membership and the network. Nothing here imports torch."""
