"""What an edit does to a network's last layer: one output replaces each group of outputs."""

from collections.abc import Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.architectures.ridge import RidgeNetwork
from csslib.data.dataset import normalize_name
from csslib.errors import UserError
from csslib.losses.replay import draw_features
from csslib.methods.imprint import ClassifierHead
from csslib.methods.least_change import append_one
from csslib.methods.plugins import STATISTICS
from csslib.model.encoder_decoder import EncoderDecoder
from csslib.model.network import Network
from csslib.runs.run import Run
from csslib.runs.serialization import load_step
from csslib.tools.edit.classes import Groups

SYNTHETIC_COUNT = 8192  # features of each of three kinds
ITERATIONS = 60


def regroup_network(run: Run, groups: Groups) -> tuple[Network, dict[str, Tensor], Groups]:
    """Merge the outputs of a run's last model. A removed class that `extend` added returns its pixels instead.

    Args:
        run: A run, with only the steps up to the one to edit.
        groups: For each output after the edit, the outputs that it merges. The first group holds the removed ones.

    Returns:
        The edited network; the stored state to regroup, which is an earlier step's if the last extensions are undone
        whole; and `groups` for that state.
    """
    index, num_outputs = _find_step_before_extensions(run, groups[0])
    groups = [[output for output in group if output < num_outputs] for group in groups]
    network, class_map, state = load_step(run.path, index)
    history = _trace_names(run, index, class_map.names)
    extension_steps = {  # of each removed output that `extend` added
        output: step
        for step, names in history.items()
        for output in groups[0][1:]
        if "extension" in run.steps[step] and names[output] in set(map(normalize_name, run.steps[step]["classes"]))
    }
    remaining = [[output for output in group if output not in extension_steps] for group in groups]
    if isinstance(network, RidgeNetwork):
        for output, step in sorted(extension_steps.items(), reverse=True):
            if output not in class_map.get_output_tiles():  # those took nothing from the old outputs
                network.weight += network.weight[:, output, None] * _compute_donors(run, step, history[step], output)
        regroup_ridge(network, remaining)
    else:
        assert isinstance(network, EncoderDecoder)
        regroup_classifier(network, remaining, state)
    return network, state, groups


def _find_step_before_extensions(run: Run, removed: Collection[int]) -> tuple[int, int]:
    """Skip the last steps if they only added `removed` outputs. Returns a step's index and its number of outputs."""
    index = len(run.steps) - 1
    num_outputs = len(run.steps[index]["iou"])
    while "extension" in (step := run.steps[index]) and not step["extension"].get("improved"):
        added = range(num_outputs - len(step["classes"]), num_outputs)
        if not added or not all(output in removed for output in added):
            break
        index -= 1
        num_outputs -= len(added)
    return index, num_outputs


def _trace_names(run: Run, index: int, names: Sequence[str]) -> dict[int, list[str | None]]:
    """For each step from `index` down to 1, the key of each of `names` then; None before it was added or merged."""
    keys: list[str | None] = [normalize_name(name) for name in names]
    history = {}
    for step in range(index, 0, -1):
        history[step] = keys
        edit = run.steps[step].get("edit", {"rename": {}, "merge": {}})
        earlier: dict[str | None, str | None] = {
            normalize_name(new): normalize_name(old) for old, new in edit["rename"].items()
        }
        earlier |= dict.fromkeys(map(normalize_name, [*edit["merge"], *run.steps[step]["classes"]]))
        keys = [earlier.get(key, key) for key in keys]
    return history


def _compute_donors(run: Run, step: int, keys: list[str | None], output: int) -> Tensor:
    """The fraction of a ridge `output`'s score that `step` subtracted from each of the outputs named by `keys`."""
    before = load_step(run.path, step - 1)[0].get_buffer("weight")
    network, class_map, _ = load_step(run.path, step)
    after, detectors = network.get_buffer("weight").tensor_split([before.shape[1]], dim=1)
    step_keys = [normalize_name(name) for name in class_map.names]
    fractions = torch.linalg.lstsq(detectors, before - after).solution[
        step_keys[before.shape[1] :].index(keys[output] or "")
    ]
    donors = torch.zeros(len(keys))
    for key, fraction in zip(step_keys, fractions.clamp(min=0), strict=False):
        donors[keys.index(key) if key in keys else 0] += fraction
    return F.normalize(donors, p=1, dim=0)


def regroup_classifier(network: EncoderDecoder, groups: Groups, state: dict[str, Tensor]) -> None:
    """Fit each merged output to be the argmax where its parts were, on draws from the class Gaussians in `state`."""
    head = ClassifierHead(network, state, network.classifier.out_channels)
    weight = head.get_weight().clone()
    if network.architecture.rule == "sigmoid":  # the background scores 0, and is predicted where no class is
        weight[:, 0] = 0
        groups = [[0], *groups[1:]]
    edited = torch.stack([weight[:, group].mean(1) for group in groups], 1)
    if merged := [output for output, group in enumerate(groups) if len(group) > 1]:
        if not state.keys() >= set(STATISTICS):
            raise UserError("This run kept no class statistics, so its classes can be renamed, but not joined.")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            features = _draw_synthetic_features(state, [part for output in merged for part in groups[output]])
        features = append_one(network.activate(features))
        logits = features @ weight
        expected = torch.stack([logits[:, group].amax(1) for group in groups], 1)
        edited[:, merged] += _fit_merged_outputs(features, features @ edited, expected, merged)
    head.set_weight(edited)


def _draw_synthetic_features(state: dict[str, Tensor], parts: list[int]) -> Tensor:
    """N×C features: of all classes, of the outputs in `parts`, and interpolations of the two, as at an edge."""
    counts, means, factors = (state[name] for name in STATISTICS)

    def draw_from(outputs: Tensor) -> Tensor:
        drawn = draw_features(means[outputs], factors[outputs], SYNTHETIC_COUNT // len(outputs) + 1).flatten(0, 1)
        return drawn[torch.randperm(len(drawn))[:SYNTHETIC_COUNT]]

    trained = counts.nonzero()[:, 0]
    trained_parts = trained[torch.isin(trained, torch.tensor(parts))]
    all_features = draw_from(trained)
    part_features = draw_from(trained_parts if len(trained_parts) else trained)
    return torch.cat([all_features, part_features, all_features.lerp(part_features, torch.rand(SYNTHETIC_COUNT, 1))])


@torch.enable_grad()
def _fit_merged_outputs(features: Tensor, logits: Tensor, expected: Tensor, merged: list[int]) -> Tensor:
    """The change to the `merged` columns that brings the softmax of `logits` nearest to that of `expected`."""
    moment = features.double().T @ features.double() / len(features)
    whitening = torch.linalg.cholesky(moment + 1e-4 * moment.diag().mean() * torch.eye(len(moment))).inverse().float()
    whitened = features @ whitening.T  # L-BFGS needs far fewer iterations on these
    targets = expected.softmax(1)
    change = torch.zeros(len(merged), len(moment), requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(logits.index_add(1, torch.tensor(merged), whitened @ change.T), targets)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return (change.detach() @ whitening).T


def regroup_ridge(network: RidgeNetwork, groups: Groups) -> None:
    """Sum the columns of each of `groups`, since a ridge head's scores are fractions of a patch."""
    network.weight = torch.stack([network.weight[:, group].sum(1) for group in groups], 1)
