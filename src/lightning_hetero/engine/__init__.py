"""The engine runs one step of the user's model as micro-batches, and weights their losses. It never sees a Trainer."""
