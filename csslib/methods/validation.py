"""Validation of a user's own method: its hook names, and the terms that its losses return."""

import difflib
import inspect
from collections.abc import Iterable, Mapping

import torch

from csslib.errors import UserError
from csslib.losses.objective import LossDict

LOG_COLUMNS = ("step", "phase", "iteration", "seconds")


def validate_hook_names(cls: type, base: type) -> None:
    """Raise a UserError if `cls` has a function that nothing calls and whose name resembles a hook of `base`."""
    user_classes = [parent for parent in cls.__mro__[:-1] if not parent.__module__.startswith("csslib.")]
    members = {name: getattr(value, "__func__", value) for own in user_classes for name, value in vars(own).items()}
    functions = {name: value for name, value in members.items() if inspect.isfunction(value)}
    called = {name for function in functions.values() for name in function.__code__.co_names}
    hooks = [name for name, _ in inspect.getmembers(base, callable) if name[0] != "_" and name not in members]
    for name in (name for name in functions if name[0] != "_" and name not in called and not hasattr(base, name)):
        matches = difflib.get_close_matches(name.lower(), hooks, 1, 0.75)
        if "loss" in name and "loss" in hooks:
            matches.append("loss")
        if matches:
            raise UserError(f"Nothing calls {cls.__name__}.{name}. Did you mean the hook {matches[0]!r}?")


def merge_terms(results: Iterable[object], weights: Mapping[str, float]) -> LossDict:
    """Return one dict of scalars from the `results` of `loss` and each `extra_loss`. A bare tensor is named "loss".

    Raises:
        UserError: If a term is no scalar, a name repeats, or a nonzero entry of `weights` matches no term.
    """
    terms: LossDict = {}
    for result in results:
        if not isinstance(result, Mapping | torch.Tensor):
            raise UserError(f"A loss returns a dict of named tensors, not {type(result).__name__}.")
        for name, term in (result if isinstance(result, Mapping) else {"loss": result}).items():
            term = torch.as_tensor(term)
            if term.numel() != 1:
                raise UserError(f"The loss term {name!r} has shape {tuple(term.shape)}. Take its mean or sum.")
            if name in terms or name in LOG_COLUMNS:
                raise UserError(f"A plugin or the loss log already uses the name {name!r}. Rename that loss term.")
            terms[name] = term.reshape(())
    if unmatched := [name for name, weight in weights.items() if weight and name not in terms]:
        raise UserError(
            f"The weight {unmatched[0]!r} matches none of the loss's terms: {', '.join(terms)}. "
            "Return each term in every iteration, as 0 where no pixel qualifies."
        )
    device = next((term.device for term in terms.values() if not term.is_cpu), None)
    return {name: term.to(device) for name, term in terms.items()}  # a Python 0 starts on the CPU
