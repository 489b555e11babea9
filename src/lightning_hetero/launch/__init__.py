"""Starting ranks, and stopping all of them when one fails."""
