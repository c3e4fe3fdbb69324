import pytest
import torch

from csslib.losses.kdd import kdd_loss


@pytest.mark.parametrize("distance", ["plain", "smooth"])
def test_equals_equations_9_and_10(assert_equivalent, distance):
    teacher = torch.randn(2, 5, 4, 4).double()
    small = torch.tensor([-1, 0, 1, 3, 5])[torch.randint(5, (2, 4, 4))]  # of old classes 1 to 4, two are absent
    labels = small.repeat_interleave(3, 1).repeat_interleave(3, 2)

    def compute_reference(student):
        distances = []
        for c in (1, 3):
            student_features, teacher_features = (
                torch.stack([f[b, :, i, j] ** 2 for b, i, j in (small == c).nonzero()]).mean(0)
                for f in (student, teacher)
            )
            distances.append(
                (student_features - teacher_features).norm()
                if distance == "plain"
                else ((student_features - teacher_features) ** 2).sum() / (teacher_features**2).sum()
            )
        return sum(distances) / (4 if distance == "plain" else 2)

    assert_equivalent(
        lambda student: kdd_loss(student, teacher, labels, 5, distance), compute_reference, torch.randn(2, 5, 4, 4)
    )


@pytest.mark.parametrize("distance", ["plain", "smooth"])
@pytest.mark.parametrize("label", [-1, 0, 3])
def test_no_old_class_gives_zero(distance, label):
    student = torch.randn(1, 4, 2, 2, requires_grad=True)
    loss = kdd_loss(student, torch.randn(1, 4, 2, 2), torch.full((1, 8, 8), label), 3, distance)
    assert loss == 0 and (torch.autograd.grad(loss, student)[0] == 0).all()


def test_the_whole_map_mean_is_eq_9_for_each_image():
    student, teacher, labels = torch.randn(2, 3, 4, 4), torch.randn(2, 3, 4, 4), torch.randint(0, 4, (2, 4, 4))
    distances = [
        ((student[image] ** 2 - teacher[image] ** 2) * (labels[image] == output)).mean((1, 2)).norm()
        for image in range(2)
        for output in (1, 2)
    ]
    torch.testing.assert_close(kdd_loss(student, teacher, labels, 3, whole_map=True), torch.stack(distances).mean())
