"""Undo and redo of edits to the stroke masks."""

from typing import NamedTuple

import numpy as np

MAX_UNDO_DEPTH = 100


class MaskChange(NamedTuple):
    """New values for some pixels of one image's mask."""

    stem: str
    flat_indices: np.ndarray
    values: np.ndarray


class Edit(NamedTuple):
    """One undoable action. Its values go by name, since a deleted class's id may be taken by another."""

    changes: list[MaskChange]
    names: dict[int, str]  # of the changes' values


class History:
    """The edits that would undo the last actions, and those that would redo the undone ones."""

    def __init__(self) -> None:
        self.undo_stack: list[Edit] = []
        self.redo_stack: list[Edit] = []

    def record(self, inverse: Edit) -> None:
        """Store the `inverse` of a new action, after which nothing can be redone."""
        self.undo_stack = [*self.undo_stack, inverse][-MAX_UNDO_DEPTH:]
        self.redo_stack = []

    def rename_class(self, old_name: str, new_name: str) -> None:
        """Replace `old_name` by `new_name` in every stored edit."""
        for edit in (*self.undo_stack, *self.redo_stack):
            edit.names.update({value: new_name for value, name in edit.names.items() if name == old_name})
