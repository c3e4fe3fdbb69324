"""The effect of an edit on a model's class list."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from csslib.data.dataset import normalize_name
from csslib.errors import UserError, describe_unknown_name
from csslib.model.network import ClassMap

Groups = list[list[int]]  # for each output after an edit, the earlier outputs that it combines


@dataclass(frozen=True)
class ClassEdit:
    """The requested changes. All refer to the names before the edit, so two classes can swap theirs."""

    rename: dict[str, str]
    remove: list[str]
    merge: dict[str, list[str]]

    @classmethod
    def from_arguments(
        cls, rename: Mapping[str, str], remove: Iterable[str], merge: Mapping[str, Iterable[str]]
    ) -> "ClassEdit":
        """Validate the `rename`, `remove` and `merge` arguments of `edit`. One name may stand for a list of one."""
        if not (isinstance(rename, Mapping) and isinstance(merge, Mapping)):
            raise UserError("`rename` and `merge` are mappings, such as {'cat': 'lynx'} and {'pet': ['cat', 'dog']}.")
        if not (rename or remove or merge):
            raise UserError("Nothing to edit: give rename, remove or merge.")
        return cls(
            {_parse_name(old_name): _parse_name(new_name) for old_name, new_name in rename.items()},
            _parse_names(remove),
            {_parse_name(name): _parse_names(parts) for name, parts in merge.items()},
        )

    def apply(self, class_map: ClassMap) -> tuple[ClassMap, Groups]:
        """Return `class_map` after the edit, and its groups. A merged class has the id of its earliest part."""
        start = int(class_map.closed)
        outputs = {normalize_name(name): output for output, name in enumerate(class_map.names[start:], start)}
        edited_names = [*self.rename, *self.remove, *(part for parts in self.merge.values() for part in parts)]
        for name in edited_names:
            if normalize_name(name) not in outputs:
                raise UserError(describe_unknown_name("class name", name, class_map.names[start:]))
        if duplicate := _find_duplicate(edited_names):
            raise UserError(f"{duplicate!r} is named twice. One edit changes each class once.")

        groups = {output: [output] for output in range(len(class_map.names))}
        names = dict(enumerate(class_map.names))
        names |= {outputs[normalize_name(old_name)]: new_name for old_name, new_name in self.rename.items()}
        for name, parts in self.merge.items():
            if len(parts) < 2:
                raise UserError(f"Merging into {name!r} needs two classes or more. If it is one of them, list it too.")
            first, *others = sorted(outputs[normalize_name(part)] for part in parts)
            tiles = {class_map.get_output_tiles().get(output) for output in (first, *others)}
            if len(tiles) > 1:
                raise UserError(f"{', '.join(parts)} cannot be merged: they are predicted at different tile sizes.")
            names[first] = name
            groups[first] += [groups.pop(output)[0] for output in others]
        for name in self.remove:
            if not (output := outputs[normalize_name(name)]):
                raise UserError(f"{name!r} is the background, so it cannot be removed.")
            groups[0] += groups.pop(output)
        if len(groups) == 1:
            raise UserError("This edit would leave the model with no class.")
        if duplicate := _find_duplicate([names[output] for output in groups]):
            raise UserError(f"Two classes would be called {duplicate!r}. Choose another name, or merge them.")
        edited_map = replace(
            class_map,
            ids=tuple(class_map.ids[output] for output in groups),
            names=tuple(names[output] for output in groups),
            first=sum(output < class_map.first for output in groups),
            class_tiles=tuple(pair for pair in class_map.class_tiles if class_map.ids.index(pair[0]) in groups),
        )
        return edited_map, list(groups.values())


def _find_duplicate(names: list[str]) -> str | None:
    counts = Counter(map(normalize_name, names))
    return next((name for name in names if counts[normalize_name(name)] > 1), None)


def _parse_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise UserError(f"A class name must be one line of text; got {name!r}.")
    return " ".join(name.split())


def _parse_names(names: Iterable[str]) -> list[str]:
    is_collection = isinstance(names, Iterable) and not isinstance(names, str)
    return [_parse_name(name) for name in (names if is_collection else [names])]
