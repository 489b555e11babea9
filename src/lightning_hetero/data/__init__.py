"""Splitting the user's loaders and streams between the ranks, according to the plan."""
