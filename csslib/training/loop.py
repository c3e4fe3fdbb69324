"""The one training loop: every method, every phase and `add_classes`, on any device."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from csslib.losses.objective import LossDict

type Backward[Batch] = Callable[[Batch], LossDict]  # sets the gradients for a batch, and returns its detached terms


def compute_polynomial_decay(progress: float) -> float:
    """Return the reference implementations' learning rate factor at `progress`, from 0 to 1."""
    return (1 - progress) ** 0.9


def compute_warmup_decay(progress: float) -> float:
    """Return polynomial decay with a linear warm-up over the first fifth: Adam's first steps have full size."""
    return compute_polynomial_decay(progress) * min(1, 0.1 + 4.5 * progress)


def run_training_loop[Model: nn.Module, Batch](
    model: Model,
    criterion: Callable[[Model, Batch], LossDict],
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Batch],
    num_iterations: int,
    *,
    weights: Mapping[str, float] | None = None,
    schedule: Callable[[float], float] = compute_polynomial_decay,
    max_grad_norm: float = 0,
    start_iteration: int = 0,
    on_iteration: Callable[[int, LossDict], None] | None = None,
    reduce_gradients: Callable[[list[Tensor]], None] | None = None,
    wrap_backward: Callable[[Backward[Batch]], Backward[Batch]] | None = None,
) -> LossDict:
    """Train `model` in place, and leave it in evaluation mode. No tensor is read back from the device.

    Args:
        model: The model, in the mode in which it is to be trained.
        criterion: Returns named scalar terms, given the model and a batch.
        optimizer: Holds the parameters to train, at their initial learning rates.
        batches: One batch for each iteration from `start_iteration` on.
        num_iterations: The length of the schedule.
        weights: Each term's factor in the minimized sum; 1 if not named.
        schedule: The learning rate's factor, given the completed fraction of the iterations.
        max_grad_norm: The limit on the gradient's norm; 0 for none.
        start_iteration: The number of iterations completed before a resumption.
        on_iteration: Called with the number of completed iterations and the last one's unweighted terms.
        reduce_gradients: Averages the parameters' gradients over the training processes, in place.
        wrap_backward: Wraps the forward and backward pass, for example to replay it as a CUDA graph.

    Returns:
        The last iteration's unweighted terms.
    """
    scheduler = LambdaLR(optimizer, lambda count: schedule((start_iteration + count) / max(1, num_iterations)))
    backward = build_backward(partial(criterion, model), optimizer, weights or {}, max_grad_norm, reduce_gradients)
    backward = wrap_backward(backward) if wrap_backward else backward
    terms: LossDict = {}
    completed = start_iteration
    for batch in islice(batches, num_iterations - start_iteration):
        terms = backward(batch)
        optimizer.step()
        scheduler.step()
        completed += 1
        if on_iteration:
            on_iteration(completed, terms)
    if completed < num_iterations:
        raise ValueError(f"batches ended after iteration {completed}, but num_iterations={num_iterations}.")
    optimizer.zero_grad()
    model.eval()
    return terms


def build_backward[Batch](
    compute_terms: Callable[[Batch], LossDict],
    optimizer: torch.optim.Optimizer,
    weights: Mapping[str, float],
    max_grad_norm: float = 0,
    reduce_gradients: Callable[[list[Tensor]], None] | None = None,
) -> Backward[Batch]:
    """Return the forward and backward pass of `run_training_loop`, which describes the arguments."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def run_backward(batch: Batch) -> LossDict:
        optimizer.zero_grad()
        terms = compute_terms(batch)
        torch.stack([weights.get(name, 1) * term.float() for name, term in terms.items()]).sum().backward()
        if reduce_gradients:
            reduce_gradients(parameters)
        if max_grad_norm:
            nn.utils.clip_grad_norm_(parameters, max_grad_norm)
        return {name: term.detach() for name, term in terms.items()}

    return run_backward
