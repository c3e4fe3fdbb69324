import torch

from csslib.losses import replay


def test_drawn_features_have_each_class_s_mean_and_covariance():
    features = torch.einsum("bchw,cd->bdhw", torch.randn(4, 3, 16, 16), torch.randn(3, 3)) + 2
    labels = torch.randint(-1, 2, (4, 16, 16))
    moments = [replay.moment(replay.as_rows(features)[labels.flatten() == index]) for index in range(3)]
    counts, means, factors = replay.gaussians(torch.stack(moments))
    drawn = replay.draw_features(means, factors, 100_000)
    for c in (0, 1):
        class_features = features.permute(0, 2, 3, 1)[labels == c]
        assert counts[c] == len(class_features)
        torch.testing.assert_close(drawn[c].mean(0), class_features.mean(0), atol=0.03, rtol=0)
        torch.testing.assert_close(drawn[c].T.cov(), class_features.T.cov(correction=0), atol=0.05, rtol=0.02)
    assert counts[2] == 0 and drawn.isfinite().all()


def test_replay_loss(assert_equivalent):
    teacher = torch.randn(3, 2, 3).double()

    def compute_reference(student):
        losses = [-(teacher[c].softmax(1) * student[c].softmax(1)[:, :3].log()).sum(1).mean() for c in range(3)]
        return (2 * losses[0] + 3 * losses[1] + 2 * losses[2]) / 7  # the background counts as the rarest class

    assert_equivalent(
        lambda z: replay.replay_loss(z, teacher, torch.tensor([1e4, 9, 4]).double()),
        compute_reference,
        torch.randn(3, 2, 4),
    )
