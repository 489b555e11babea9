"""Timing steps and showing the result."""
