"""Lets ranks sit out of a Trainer's fit, and come back."""
