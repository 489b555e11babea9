"""Runs a Trainer's call on a driver's workers, and brings the results back."""
