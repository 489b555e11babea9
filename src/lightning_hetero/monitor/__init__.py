"""Step timings, memory readings, the table of ranks and the record of a run."""
