"""`add_classes` and `SegmenterAdapter`: the core, applied to any PyTorch segmenter. It imports only the core."""
