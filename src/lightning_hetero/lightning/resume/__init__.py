"""Saves a Trainer's state in a checkpoint, and resumes from any step."""
