"""Placing and starting workers on a Ray cluster."""
