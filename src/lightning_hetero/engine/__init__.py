"""One step of the user's model: its micro-batches, and the weights of their losses. It never sees a Trainer."""
