"""Layer 7: the strategy, the accelerator, and everything else that sees a Trainer."""
