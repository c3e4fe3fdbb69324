import pytest
import torch

import csslib
from csslib.errors import UserError
from csslib.methods import METHODS
from csslib.methods.plugins import STATISTICS
from csslib.methods.plugins.logit_adjustment import compute_logit_offsets
from csslib.methods.registry import merge_states
from csslib.runs.files import read_tensors


@pytest.mark.parametrize("name", ["finetune", "plop"])
def test_replay_fusion_and_rc_go_with_any_method(tiny, tmp_path, name):
    run = csslib.train(**tiny, method=name, replay=3, realign=5, fusion=True, rc=True, out=tmp_path / "run")
    assert run.losses.query("step > 0 and phase == 'main'").replay.gt(0).all()
    assert len(read_tensors(run.path / "step_2" / "memory.safetensors")[0]["class_means"]) == 5


def test_fusion_keeps_the_root_of_n_over_k(tiny, trained, tmp_path):
    runs = [
        csslib.train(**tiny, base=trained.path, fusion=on, realign=0, last_step=1, out=tmp_path / str(on))
        for on in (False, True)
    ]
    start, free, fused = (
        read_tensors(run.path / f"step_{i}" / "model.safetensors")[0]
        for run, i in ((trained, 0), (runs[0], 1), (runs[1], 1))
    )
    name = "decoder.mix.weight"
    torch.testing.assert_close(
        fused[name] - start[name], (free[name] - start[name]) * (1 / 4) ** 0.5, atol=1e-7, rtol=1e-3
    )
    assert torch.equal(fused["classifier.weight"][3], free["classifier.weight"][3])


def test_balance_raises_the_odds_of_rare_classes_once(trained, build_test_step):
    def offsets(index):
        steps = [build_test_step(trained.path, "sgd_kdd", index, balance=power)[1] for power in (0, 0.5)]
        plain, balanced = ([step.teacher.classifier.bias, step.network.classifier.bias[: step.old]] for step in steps)
        return (torch.stack(balanced) - torch.stack(plain)).detach()

    counts = read_tensors(trained.path / "step_0" / "memory.safetensors")[0]["class_counts"]
    assert counts.argmax() == 0
    torch.testing.assert_close(offsets(1).exp(), (counts[0] / counts).sqrt().expand(2, -1))
    assert not offsets(2).any()


def test_balance_leaves_an_output_with_no_pixels_alone():
    torch.testing.assert_close(
        compute_logit_offsets(torch.tensor([0.0, 900, 100]), 0.5).exp(), torch.tensor([1.0, 1, 3])
    )


@pytest.mark.parametrize("count", [0, 2])
def test_share_background_changes_only_the_background_and_the_new_outputs(trained, build_test_step, count):
    network = build_test_step(trained.path, "ilt", task="2-2")[1].network
    features = torch.randn(1, network.classifier.in_channels, 3, 3)
    before = network.classifier(features)[:, : 5 - count].softmax(1)
    network.share_background(count)
    after = network.classifier(features).softmax(1)
    torch.testing.assert_close(after[:, 1 : 5 - count], before[:, 1:])
    torch.testing.assert_close(after[:, 0] * (count + 1), before[:, 0])
    with pytest.raises(ValueError, match="count.*5"):
        network.share_background(5)


def test_old_gaussians_follow_the_features_with_and_without_realignment(trained, build_test_step):
    def compute_mean_shift(**settings):
        method, step = build_test_step(trained.path, "mib", **settings)
        before = step.memory["class_means"]
        step.network.decoder.register_forward_hook(lambda module, inputs, output: output + 2)
        method.main_phase = lambda step: None
        for build_phase in method.stages(step):
            build_phase(step)
        method.update_memory(step)
        return step.memory["class_means"][:3] - before

    realigned = compute_mean_shift(realign=1)
    assert (realigned - 2).abs().max() < 1  # the estimate is shrunk towards no drift
    torch.testing.assert_close(compute_mean_shift(realign=0), realigned)
    torch.testing.assert_close(compute_mean_shift(later_warmup=0), realigned)


def test_no_statistic_is_written_with_class_statistics_off(tiny, tmp_path, monkeypatch, write_dataset):
    monkeypatch.setenv("CSSLIB_RUNS", str(tmp_path / "runs"))
    run = csslib.train(**tiny, class_statistics=False, realign=2, last_step=1)
    data = write_dataset({8: (9, "dots")}, 6)
    quick = {"epochs": 1, "later_warmup": 2, "realign": 2}
    csslib.extend(run, data, tmp_path / "extended", method="sgd_kdd", **quick)
    files = list(tmp_path.rglob("memory.safetensors"))
    assert len(files) == 6 and not any(read_tensors(file)[0] for file in files)  # the shared step 0 is among them
    with pytest.raises(UserError, match="replay needs class statistics"):
        csslib.extend(run, data, tmp_path / "replayed", method="sgd_kdd_plus", **quick)


@pytest.mark.parametrize("settings", [{"replay": 1}, {"balance": 1}, {"method": "sdr"}], ids=str)
def test_class_statistics_off_is_rejected_where_state_is_needed(tiny, tmp_path, settings):
    with pytest.raises(UserError, match="class_statistics=False"):
        csslib.train(**tiny | settings, class_statistics=False, out=tmp_path / "run")


def test_a_method_without_plugins_keeps_no_outdated_gaussians(tiny_for):
    class Bare(METHODS["mib"]):
        plugins = ()

    run = csslib.train(**tiny_for(Bare), last_step=1)
    assert not read_tensors(run.path / "step_1" / "memory.safetensors")[0]


def test_each_method_merges_its_own_state():
    sums = torch.tensor([[1.0], [2], [4]])
    statistics = torch.tensor([1.0, 1, 1]), torch.tensor([[0.0], [5], [6]]), torch.full((3, 1, 1), 4.0)
    memory = dict.fromkeys(["prototype_sums", "decoder_sums", "statistic_sums", "helper.2.bias", "unknown"], sums)
    memory |= {"exemplar_photos": sums, "exemplar_labels": torch.tensor([-1, 0, 1, 2], dtype=torch.int16)}
    merged = merge_states(memory | dict(zip(STATISTICS, statistics, strict=True)), [[0, 2], [1]])
    assert merged.pop("helper.2.bias") is None
    assert {name: values.flatten().tolist() for name, values in merged.items()} == {
        **{name: [5, 2] for name in ("prototype_sums", "decoder_sums", "statistic_sums")},
        "exemplar_photos": [1, 2, 4],
        "exemplar_labels": [-1, 0, 1, 0],
        "class_counts": [2, 1],
        "class_means": [3, 5],
        "class_factors": [5, 4],
    }
