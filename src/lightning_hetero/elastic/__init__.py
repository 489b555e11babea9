"""Layer 5: commits, checkpoints, and ranks that join or leave during a run."""
