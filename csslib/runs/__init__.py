"""The run directory: planning a run, its identity, its files and its checkpoints."""
