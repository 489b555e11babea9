"""Combining torchmetrics, predictions and collected outputs across ranks with unequal batches."""
