"""Synchronisation of the replicas' gradients, buffers and weights."""
