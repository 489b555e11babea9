"""This package runs the trials of `hetero test` and `hetero benchmark`. A trial is a short run of a script."""
