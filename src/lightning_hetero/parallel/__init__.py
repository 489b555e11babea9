"""Layer 3: making the replicas agree, on gradients, buffers and weights."""
