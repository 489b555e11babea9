"""This package runs a Fabric loop on a driver's workers, which may come and go. `docs/architecture.md` says how."""
