"""Communication between ranks: process groups, exchanges of Python values, and the bridge backend."""
