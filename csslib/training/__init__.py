"""Training on plain PyTorch objects: the loop, classifier fitting and `add_classes`."""
