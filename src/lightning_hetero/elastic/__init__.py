"""Layer 5: commits, checkpoints and changes of the ranks."""
