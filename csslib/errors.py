"""The exception for invalid input, and what a notebook shows instead of a traceback."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """An error that the user can fix. The command line prints it without a traceback and exits with status 2."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows instead of the traceback."""
        return str(self).splitlines()


@contextmanager
def annotate_interrupt(message: str) -> Iterator[None]:
    """Add `message` as a note to a KeyboardInterrupt. A notebook shows only that note."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(message)
        vars(interrupt)["_render_traceback_"] = lambda: [message]
        raise


def describe_unknown_name(category: str, name: str, known: Collection[str]) -> str:
    """Return the error message for an unknown `name` of a `category`, with the closest of the `known` names."""
    hint = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, known, 1))
    return f"Unknown {category} {name!r}.{hint} {category.capitalize()}s: {', '.join(known)}."
