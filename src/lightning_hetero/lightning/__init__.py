"""The strategy, the accelerator, and everything else that sees a Trainer."""
