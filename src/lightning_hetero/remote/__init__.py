"""Runs that a driver hands to workers: on Ray, and from a notebook."""
