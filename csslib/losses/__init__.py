"""Pure functions of tensors, each beside its equation, and `objective.SGDKDDLoss`, which combines them."""
