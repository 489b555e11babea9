"""Errors, logging, timeouts, serialisation and the registry of state."""
