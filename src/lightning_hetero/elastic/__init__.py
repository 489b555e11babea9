"""Commits, checkpoints, and ranks that join or leave during a run."""
