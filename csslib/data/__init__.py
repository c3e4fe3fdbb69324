"""Labeled images, how a task splits them into steps, and their batches."""
