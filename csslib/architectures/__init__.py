"""Backbones, pretrained weights and network variants beyond those of `csslib.model`."""
