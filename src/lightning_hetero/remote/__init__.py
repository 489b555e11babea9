"""Runs that a driver hands to workers: on Ray, and from a notebook. The files here serve both sides."""
