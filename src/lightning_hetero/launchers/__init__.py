"""Starting ranks on this machine, under a scheduler or on Ray."""
