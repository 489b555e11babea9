"""Giving each rank its slice of every global batch."""
