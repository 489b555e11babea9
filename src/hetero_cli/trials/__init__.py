"""The short runs that `hetero test` and `hetero benchmark` make."""
