"""Optimizer sharding: each row of a parameter has an owner, which holds its optimizer state and steps it."""
