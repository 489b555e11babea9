"""The parts that carry out one call of fit, validate, test or predict on one rank."""
