"""Running a Trainer's call on a driver's workers, and bringing the results back."""
