"""Combining what ranks computed into what one process would have."""
