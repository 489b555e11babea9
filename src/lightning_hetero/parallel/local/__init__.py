"""Local steps: each rank steps its own optimizer, and the ranks average their changes once in a round."""
