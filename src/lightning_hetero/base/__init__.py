"""Layer 0: errors, logging, timeouts, serialisation and the registry of state."""
