"""A worker's side of a driver's run."""
