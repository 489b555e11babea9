"""This package is the `hetero` command. It is separate from `lightning_hetero` so that it starts without torch."""
