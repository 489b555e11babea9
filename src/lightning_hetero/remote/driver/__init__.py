"""The caller's side of a run that workers carry out."""
