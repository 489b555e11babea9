"""Layer 6: starting ranks on this machine, under a scheduler or on Ray."""
