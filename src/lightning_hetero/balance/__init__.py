"""How much of each global batch a rank gets. Plain Python, with no torch."""
