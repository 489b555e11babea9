"""A rank's part in a change of ranks. The driver's is in `remote.driver.roster`."""
