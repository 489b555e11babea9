"""One call of the Trainer on one rank: its loops, its steps, and what it shows and records."""
