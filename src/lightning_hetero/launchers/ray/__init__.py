"""Places and starts workers on a Ray cluster."""
