"""The cost model and planner that choose each rank's share of a global batch. This package does not import torch."""
