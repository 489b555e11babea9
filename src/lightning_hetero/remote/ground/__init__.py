"""The places where a driver's workers run: this machine, and Ray."""
