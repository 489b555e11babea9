"""Saving a Trainer's state in a checkpoint, and resuming from any step."""
