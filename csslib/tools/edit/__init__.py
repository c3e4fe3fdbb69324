"""`edit`: rename, remove and merge a run's classes, with no images."""

from csslib.tools.edit.editing import edit

__all__ = ["edit"]
