"""The `hetero` command. It is apart from `lightning_hetero`, so that it starts without importing torch."""
