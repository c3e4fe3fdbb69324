"""What a method or a plugin written outside the library can do."""

from functools import partial

import pytest
import torch
from torch import nn

import csslib
from csslib.config import option
from csslib.errors import UserError
from csslib.losses.pixelwise import cross_entropy, distillation
from csslib.methods import Phase
from csslib.runs.files import read_tensors


class LwF(csslib.Method):
    """As docs/architecture.md shows it."""

    @classmethod
    def defaults(cls, config, kind):
        return {"weights": {"kd": 100}}

    def loss(self, student, teacher, labels):
        return {
            "segmentation": cross_entropy(student.logits, labels).mean(),
            "kd": distillation(student.logits, teacher.logits),
        }


class Projector(csslib.Plugin):
    """Uses every hook: a module of its own, fitted in a phase of its own and then trained along."""

    trains_first_step = True
    rule = "sigmoid"
    keep_on_cpu = ("seen",)

    class Settings(csslib.Config):
        width: int = option(2, "the projector's channels", ge=1)

    def start_outputs(self, step):
        step.network.classifier.weight.data[step.old :] = 0

    def before_step(self, step):
        step.modules["projector"] = nn.Conv2d(32, self.config.width, 1)
        step.memory["seen"] = torch.zeros(len(step.data))

    def phases(self, step, stages):
        return [self.fit_projector, *stages]

    def fit_projector(self, step):
        projector = step.modules["projector"]

        def noise(iterations):
            return (torch.randn(4, 32, 1, 1) for _ in iterations)

        def loss(batch):
            return {"fit": (projector(batch) - batch[:, :1]).square().mean()}

        optimizer = torch.optim.Adam(projector.parameters(), 0.01)
        return Phase("projector", 6, optimizer, loss, noise, schedule=lambda done: 1 if done < 0.75 else 0.1)

    def batches(self, step, batches):
        for batch in batches:
            step.memory["seen"].index_add_(0, batch.ids, torch.ones(len(batch.ids)))
            yield batch._replace(photos=batch.photos // int(torch.randint(1, 3, ())))

    def extra_loss(self, step, batch, student, teacher):
        mirrored = step.forward(step.network, batch.photos.flip(3), batch.labels.shape[1:])
        return {"mirror": step.modules["projector"](mirrored.decoded.flip(3) - student.decoded).square().mean()}


class WithProjector(LwF):
    plugins = (*LwF.plugins, Projector)


def test_the_documented_method_trains_and_shares_step_0(tiny):
    run, baseline = csslib.train(**tiny, method=LwF), csslib.train(**tiny, last_step=0)
    assert run.steps[0] == baseline.steps[0] and run.losses.query("step > 0 and phase == 'main'").kd.gt(0).all()


def test_a_plugin_s_phases_modules_and_memory_resume_exactly(tiny, tmp_path, interrupt_training, assert_same_run):
    train = partial(csslib.train, **tiny, method=WithProjector, width="3", last_step=1)
    for step in (0, 1):
        for phase in ("projector", "main"):
            interrupt_training(partial(train, out=tmp_path / "resumed"), step, phase)
    run = train(out=tmp_path / "unbroken")
    assert_same_run(train(out=tmp_path / "resumed"), run)
    assert run.settings["width"] == 3 and run.losses.query("phase == 'main'").mirror.gt(0).all()
    assert read_tensors(run.path / "step_1" / "memory.safetensors")[0]["seen"].sum() == 4 * 4


def test_its_settings_are_typed_and_its_step_0_is_its_own(tiny, trained):
    with pytest.raises(UserError, match="width=0"):
        csslib.plan(**tiny, method=WithProjector, width=0)
    with pytest.raises(UserError, match="step 0 of its own"):
        csslib.train(**tiny, method=WithProjector, base=trained.path)


def test_the_sigmoid_rule_is_saved_with_the_model(tiny):
    model = csslib.load(csslib.train(**tiny, method=WithProjector, last_step=0))
    model.network.classifier.weight.zero_()
    for biases, expected in (([-9.0, -1, -2], 0), ([9.0, 1, 2], 2)):  # the background's own score plays no part
        model.network.classifier.bias.copy_(torch.tensor(biases))
        assert (model.predict(torch.zeros(8, 8, 3, dtype=torch.uint8).numpy()) == expected).all()


def test_cuda_graphs_are_for_methods_and_plugins_that_opt_in(trained, build_test_step):
    class Branches(csslib.methods.METHODS["mib"]):
        pass

    class OptsIn(LwF):
        cuda_graphs = True

    class NotItsPlugin(LwF):
        cuda_graphs = True
        plugins = (*LwF.plugins, csslib.Plugin)

    for method, expected in (
        ("sgd_kdd_plus", True),
        (LwF, False),
        (Branches, False),
        (OptsIn, True),
        (NotItsPlugin, False),
    ):
        instance, step = build_test_step(trained.path, method)
        assert instance.main_phase(step).cuda_graphs is expected


class ShiftsBiases(csslib.Plugin):
    """Adds a phase to every step, and declares nothing."""

    def phases(self, step, stages):
        return [*stages, self.shift_biases]

    def shift_biases(self, step):
        step.network.classifier.bias.data[0] += 1


def test_a_plugin_s_step_0_phase_runs_with_and_without_out(tiny, tmp_path, assert_same_run):
    class WithShift(LwF):
        plugins = (*LwF.plugins, ShiftsBiases)

    train = partial(csslib.train, **tiny, method=WithShift, last_step=1)
    assert_same_run(train(), train(out=tmp_path / "run"))


@pytest.mark.parametrize("hook", ["after_step", "fit", "main_phase", "optimiser", "phases", "stages"])
def test_overriding_a_step_0_hook_stops_sharing_unless_declared_harmless(hook):
    config = csslib.plan().config
    override = {hook: lambda *_: None}
    declared = type("Declared", (LwF,), override | {"changes_first_step": False})
    assert declared.shares_first_step(config)
    assert not type("Subclass", (declared,), override).shares_first_step(config)
    assert not type("Mixed", (type("Mixin", (), override), LwF), {}).shares_first_step(config)
