"""`SGDKDDLoss` on outputs that no csslib network produced."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import csslib
from csslib.losses import pixelwise, pseudo_labels
from csslib.losses.kdd import kdd_loss
from csslib.losses.objective import SGDKDDLoss
from csslib.losses.sgd import sgd_loss


class Model(nn.Module):
    def __init__(self, num_classes, num_stages=4):
        super().__init__()
        self.stages = nn.ModuleList(nn.Conv2d(5 if index else 3, 5, 3, padding=1) for index in range(num_stages))
        self.classifier = nn.Conv2d(5, num_classes, 1)
        self.order = list(range(num_classes))

    def forward(self, images):
        maps = [images]
        for stage in self.stages:
            maps.append(3 * stage(maps[-1]))
        return SimpleNamespace(stages=maps[1:], decoded=maps[-1], logits=self.classifier(maps[-1])[:, self.order])


@pytest.fixture
def batch():
    return torch.randn(2, 3, 10, 22), torch.tensor([0, 0, 0, 4, 255])[torch.randint(5, (2, 10, 22))]


def compute_losses(student, teacher, images, labels, **settings):
    criterion = SGDKDDLoss(4, **settings)
    criterion.fit_thresholds(teacher, [(images[:1], labels[:1]), (images[1:], labels[1:])])
    return criterion(student(images), teacher(images), labels)


@pytest.mark.parametrize(("num_stages", "kernels"), [(1, [2]), (2, [4, 2]), (4, [8, 8, 4, 2]), (5, [8, 8, 8, 4, 2])])
def test_terms_are_the_weighted_functions_for_any_number_of_stages(batch, num_stages, kernels):
    images, labels = batch
    models = Model(5, num_stages), Model(4, num_stages)
    student, teacher = (model(images) for model in models)
    thresholds = pseudo_labels.quantile_thresholds(pseudo_labels.entropy_histogram(teacher.logits, labels))
    combined = pseudo_labels.combine_labels(labels, pseudo_labels.pseudo_labels(teacher.logits, thresholds))
    stages = zip(student.stages, teacher.stages, kernels, strict=True)
    expected = {
        "segmentation": pixelwise.unbiased_cross_entropy(student.logits, combined, 4),
        "kd": 7 * pixelwise.unbiased_distillation(student.logits, teacher.logits, where=labels != 4),
        "sgd": 3 * sum(sgd_loss([left], [right], [kernel], "smooth") for left, right, kernel in stages) / num_stages,
        "kdd": kdd_loss(student.decoded, teacher.decoded, combined, 4, "smooth"),
    }
    assert all(term > 0 for term in expected.values())
    torch.testing.assert_close(compute_losses(*models, images, labels, weights={"kd": 7}), expected)


def test_no_gradient_reaches_the_teacher(batch):
    student, teacher = Model(5), Model(4)
    sum(compute_losses(student, teacher, *batch).values()).backward()
    assert all(parameter.grad is None for parameter in teacher.parameters())
    assert all(parameter.grad.any() for parameter in student.parameters())


@pytest.mark.parametrize("segmentation_loss", ["unbiased", "hard", "plain"])
def test_renumbering_the_background_and_the_ignored_label_changes_nothing(batch, segmentation_loss):
    images, labels = batch
    labels[:, 0] = 1  # an old class is labeled too
    student, teacher = Model(5), Model(4)
    expected = compute_losses(student, teacher, images, labels.byte(), segmentation_loss=segmentation_loss)
    student.order, teacher.order = [1, 2, 0, 3, 4], [1, 2, 0, 3]
    renumbered = torch.where(labels == 255, 99, torch.tensor([2, 0, 1, 3, 4])[labels.clamp(max=4)])
    settings = {"background_index": 2, "ignore_index": 99, "segmentation_loss": segmentation_loss}
    torch.testing.assert_close(compute_losses(student, teacher, images, renumbered, **settings), expected)


def test_without_a_background_class_0_is_an_ordinary_class(batch):
    images, labels = batch
    student, teacher = Model(5), Model(4)
    criterion = SGDKDDLoss(4, background_index=None)
    criterion.thresholds = torch.zeros(5)  # rejects every pseudo-label
    terms = criterion.compute_terms(student(images), teacher(images), labels)
    probabilities = student(images).logits.softmax(1)
    labeled = probabilities.gather(1, labels.clamp(max=4)[:, None])[:, 0]
    segmentation = -torch.where(labels == 255, probabilities[:, :4].sum(1), labeled).log().mean()
    kd = -((teacher(images).logits.softmax(1) * probabilities[:, :4].log()).sum(1) * (labels == 255)).mean() / 5
    torch.testing.assert_close((terms["segmentation"], terms["kd"]), (segmentation, kd))
    assert compute_losses(student, teacher, images, labels, background_index=None)["kdd"] > 0


def test_logits_are_resized_to_the_labels(batch):
    images, labels = batch
    large_labels = F.interpolate(labels[:, None].byte(), scale_factor=2)[:, 0]
    assert all(term > 0 for term in compute_losses(Model(5), Model(4), images, large_labels).values())


def test_the_loss_compiles_to_one_graph(batch):
    images, labels = batch
    student, teacher = Model(5), Model(4)
    criterion = SGDKDDLoss(4)
    criterion.fit_thresholds(teacher, [batch])
    inputs = student(images), teacher(images), labels
    compiled = torch.compile(criterion, backend="eager", fullgraph=True)  # a branch on a value would break the graph
    torch.testing.assert_close(compiled(*inputs), criterion(*inputs))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pooling": "mean"}, "pooling.*'mean'"),
        ({"weights": {"sdg": 1}}, "weights.*'sdg'"),
        ({"background_index": 4}, "background_index.*4"),
        ({"background_index": None, "kd_on_new": True}, "kd_on_new"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        SGDKDDLoss(4, **settings)


def test_missing_thresholds_and_a_wrong_class_count_are_errors(batch):
    images, labels = batch
    with pytest.raises(RuntimeError, match="fit_thresholds"):
        SGDKDDLoss(4)(Model(5)(images), Model(4)(images), labels)
    with pytest.raises(ValueError, match="num_old_classes=4"):
        compute_losses(Model(5), Model(3), images, labels)
    with pytest.raises(ValueError, match="loader"):
        SGDKDDLoss(4).fit_thresholds(Model(4), [])


@pytest.mark.slow
def test_sgd_kdd_compiles_its_loss_twice_for_any_number_of_steps(batch):
    images, labels = batch
    plan, graphs = csslib.plan(method="sgd_kdd"), []

    def count_graph(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for num_old_classes in (4, 6, 7):
        method = plan.method(plan.config)
        method.thresholds = torch.ones(num_old_classes)
        outputs = Model(num_old_classes + 1)(images), Model(num_old_classes)(images)
        torch.compile(method.loss, backend=count_graph, fullgraph=True)(*outputs, labels.clamp(max=4))
    assert len(graphs) == 2
