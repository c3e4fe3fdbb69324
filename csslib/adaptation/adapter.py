"""`SegmenterAdapter`: the outputs that the SGD and KDD losses need, and a growing classifier, for any network."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from csslib.adaptation import tracing
from csslib.errors import UserError

DEFAULT_IMAGE_SIZE = 224  # a multiple of 32, and of the patch sizes 14 and 16


@dataclass
class SegmenterOutput:
    """What `SGDKDDLoss` reads of one forward pass."""

    logits: Tensor  # B×K×h×w, at the resolution that the model returns
    stages: list[Tensor]  # B×C×h×w from each backbone stage
    decoded: Tensor  # B×C×h×w: the input of the last classifier
    classifier_inputs: list[Tensor]  # B×C×h×w for each classifier


def get_default_logits(output: Any) -> Tensor:
    """Return the tensor itself, a mapping's "out" (torchvision) or "logits" (transformers), or a tuple's first item."""
    logits = output[0] if isinstance(output, tuple | list) else output
    if isinstance(output, Mapping):
        logits = output.get("out", output.get("logits"))
    if not isinstance(logits, Tensor) or logits.ndim != 4:
        actual = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(output).__name__
        raise UserError(
            f"The model must return B×K×H×W logits, but returned {actual}. If that holds them, pass SegmenterAdapter a "
            "`get_logits` function. Heads that classify masks, such as Mask2Former's, are not supported."
        )
    return logits


def get_weight_rows(layer: nn.Module) -> Tensor:
    """Return a view of `layer.weight` whose first axis is the output channel."""
    weight = cast(Tensor, layer.weight)
    return weight.transpose(0, 1) if isinstance(layer, nn.ConvTranspose2d) else weight


class SegmenterAdapter(nn.Module):
    """Wrap a segmentation network, so that it returns a `SegmenterOutput` and can grow.

    The arguments left out are found by tracing one forward pass. `model` is shared, not copied, and holds no hook
    between calls. A model with one logit z counts as two classes with the logits (0, z).

    Args:
        model: Maps B×C×H×W images to B×K×h×w logits.
        stages: Names of the backbone modules whose outputs the SGD loss distills, shallowest first.
        classifiers: Names of the convolutions or linear layers whose outputs add up to the logits.
        get_logits: Maps the model's output to its logits.
        example_images: A batch to trace with. The default is one blank 224×224 image.

    Example:
        >>> student = SegmenterAdapter(torchvision.models.segmentation.fcn_resnet50(weights="DEFAULT"))
        >>> student.expand_classifier(["deer"])
        >>> student(images).logits.shape[1]
        22
    """

    @torch.enable_grad()
    def __init__(
        self,
        model: nn.Module,
        stages: Sequence[str] | None = None,
        classifiers: Sequence[str] | None = None,
        get_logits: Callable[[Any], Tensor] | None = None,
        example_images: Tensor | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise UserError(f"model must be a torch.nn.Module that is not scripted, got {type(model).__name__}.")
        self.model = model
        self.get_logits = get_logits or get_default_logits
        layers = [module for module in model.modules() if isinstance(module, tracing.CLASSIFIER_TYPES)]
        if not layers:
            raise UserError(f"{type(model).__name__} has no Conv2d, ConvTranspose2d or Linear layer to classify with.")
        if example_images is None:
            example_images = torch.zeros(1, tracing.count_channels(layers[0])[0], *[DEFAULT_IMAGE_SIZE] * 2)
        example_images = example_images[:1].to(layers[0].weight.device, layers[0].weight.dtype)
        try:
            trace = tracing.trace_model(model, example_images)
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            raise UserError(
                f"model(images) failed for images of shape {tuple(example_images.shape)}: {error}\n"
                "The loader's images, or SegmenterAdapter's `example_images`, must be as the model takes them."
            ) from error
        if missing := [name for name in (*(stages or ()), *(classifiers or ())) if name not in trace.modules]:
            raise UserError(f"stages and classifiers must name modules that the forward pass runs, got {missing}.")

        logits = self.get_logits(trace.output)
        self.num_channels = example_images.shape[1]
        self.num_outputs = logits.shape[1]
        self.activation = self._find_activation(trace, logits)
        if self.activation:
            logits = trace.inputs[self.activation][0]
        gradients = trace.find_sources(logits.sum())
        self.classifiers = list(classifiers or gradients)
        self._check_classifiers(logits, None if get_logits or classifiers else gradients)
        self.output_layers = sorted({*self.classifiers, *tracing.find_output_layers(model, trace, self.num_outputs)})
        self.stages = list(stages or tracing.find_stages(model, trace, example_images.shape[2:], self.output_layers))
        call_order = list(trace.modules)
        self.backbone_modules = call_order[: call_order.index(self.stages[-1]) + 1]

    @property
    def num_classes(self) -> int:
        """The number of channels of `forward`'s logits."""
        return max(self.num_outputs, 2)

    def get_class_names(self) -> list[str]:
        """Return the names in a transformers model's configuration, or else "class 0", "class 1" and so on."""
        id2label = getattr(getattr(self.model, "config", None), "id2label", None) or {}
        return [id2label.get(index, f"class {index}") for index in range(self.num_classes)]

    def forward(self, images: Tensor) -> SegmenterOutput:
        """Run the model on B×C×H×W `images`."""
        inputs, outputs = {}, {}

        def record_call(name: str, module: nn.Module, arguments: tuple, output: Any) -> None:
            inputs[name] = arguments[0] if arguments else None
            outputs[name] = output

        def get_feature_map(name: str, value: Any) -> Tensor:
            features = tracing.convert_to_feature_map(value, images.shape[2:])
            if features is None:
                raise UserError(f"Module {name!r} has no feature map for images of shape {tuple(images.shape)}.")
            return features

        names = [*self.stages, *self.classifiers, *filter(None, [self.activation])]
        modules = {name: self.model.get_submodule(name) for name in names}
        with tracing.register_hooks(modules, record_call):
            logits = self.get_logits(self.model(images))
        if self.activation:
            logits = cast(Tensor, inputs[self.activation])
        if self.num_outputs == 1:
            logits = F.pad(logits, (0, 0, 0, 0, 1, 0))
        features = [cast(Tensor, inputs[name]) for name in self.classifiers]
        for index, name in enumerate(self.classifiers):
            if isinstance(modules[name], nn.Linear):
                value = features[index]
                features[index] = value.movedim(3, 1) if value.ndim == 4 else get_feature_map(name, value)
        stages = [get_feature_map(name, outputs[name]) for name in self.stages]
        return SegmenterOutput(logits, stages, features[-1], features)

    @torch.no_grad()
    def expand_classifier(self, names: Sequence[str]) -> None:
        """Append one output for each of `names` to every head, in place, and update the model's configuration.

        A new output starts as the mean of the old ones, so no prediction changes. Create the optimizer afterwards.
        """
        config: Any = getattr(self.model, "config", None)
        id2label = dict(getattr(config, "id2label", None) or {})
        is_valid = not isinstance(names, str) and names and all(isinstance(name, str) and name for name in names)
        if not is_valid or len(set(names) - set(id2label.values())) < len(names):
            raise UserError(f"names must be a list of distinct class names that the model lacks, got {names!r}.")
        total = self.num_classes + len(names)

        def expand_rows(rows: Tensor) -> Tensor:
            if self.num_outputs == 1:
                rows = torch.cat([torch.zeros_like(rows), rows])
            return torch.cat([rows, *[rows.mean(0, keepdim=True)] * len(names)])

        for layer in map(self.model.get_submodule, self.output_layers):
            weight = expand_rows(get_weight_rows(layer))
            weight = weight.transpose(0, 1) if isinstance(layer, nn.ConvTranspose2d) else weight
            layer.weight = nn.Parameter(weight.contiguous())
            if isinstance(layer.bias, Tensor):
                layer.bias = nn.Parameter(expand_rows(layer.bias))
            setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", total)
        if self.activation and self.num_outputs == 1:
            self.model.set_submodule(self.activation, nn.Softmax(dim=1))

        if id2label:  # transformers
            old_names = [id2label[index] for index in range(self.num_outputs)]
            config.id2label = dict(enumerate([*["background"] * (self.num_outputs == 1), *old_names, *names]))
            config.label2id = {name: index for index, name in config.id2label.items()}
        elif isinstance(config, dict) and "classes" in config:  # segmentation_models.pytorch
            config["classes"] = total
            if (config.get("aux_params") or {}).get("classes") == self.num_outputs:
                config["aux_params"] = config["aux_params"] | {"classes": total}
            if self.activation and self.num_outputs == 1:
                config["activation"] = "softmax2d"
        for attribute in ("num_classes", "n_classes", "num_labels"):
            if vars(self.model).get(attribute) == self.num_outputs:
                setattr(self.model, attribute, total)
        self.num_outputs = total

    def extract_classifier_features(self, classifier_inputs: Sequence[Tensor]) -> Tensor:
        """Return B×D×h×w features whose product with a class's flattened weights, of all classifiers, is its logit."""
        maps = []
        for name, features in zip(self.classifiers, classifier_inputs, strict=True):
            layer = self.model.get_submodule(name)
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.kernel_size != (1, 1):
                # A depthwise copy with one-hot kernels unfolds the input, with the layer's own stride and padding.
                unfold = copy.deepcopy(layer)
                unfold.groups = layer.in_channels
                unfold.bias = None
                kernels = torch.eye(layer.weight[0, 0].numel()).to(features).repeat(layer.in_channels, 1)
                leading = (layer.in_channels, -1) if isinstance(layer, nn.ConvTranspose2d) else (-1, 1)
                unfold.weight = nn.Parameter(kernels.view(*leading, *layer.kernel_size), requires_grad=False)
                features = unfold(features)
            maps.append(features)
        size = max(features.shape[2:] for features in maps)
        return maps[0] if len(maps) == 1 else torch.cat([F.interpolate(m, size, mode="bilinear") for m in maps], 1)

    def _find_activation(self, trace: tracing.Trace, output: Tensor) -> str | None:
        """Return the name of the sigmoid or softmax module that returns `output`, if there is one."""
        name = next((name for name, value in trace.modules.items() if value is output), "")
        module = self.model.get_submodule(name)
        if isinstance(module, nn.Sigmoid) and self.num_outputs > 1:
            raise UserError(f"The model has {self.num_outputs} sigmoid outputs. Multi-label heads are not supported.")
        return name if isinstance(module, nn.Sigmoid | nn.Softmax | nn.Softmax2d | nn.LogSoftmax) else None

    def _check_classifiers(self, logits: Tensor, gradients: Mapping[str, Tensor] | None) -> None:
        """Raise UserError unless the classifiers can grow and, by the `gradients` of their sum, `logits` are theirs."""
        layers = [self.model.get_submodule(name) for name in self.classifiers]
        if not layers or not all(
            isinstance(layer, tracing.CLASSIFIER_TYPES)
            and tracing.count_channels(layer)[1] == self.num_outputs
            and getattr(layer, "groups", 1) == 1
            and isinstance(layer.weight, nn.Parameter)
            for layer in layers
        ):
            raise UserError(
                f"The head is not supported: the {self.num_outputs} logits must come from plain Conv2d, "
                f"ConvTranspose2d or Linear layers with one output a class, but come from {self.classifiers}."
            )
        # Resizing, cropping and adding keep this gain at 1. Log-probabilities are valid logits too.
        gains = [float(gradient.float().sum()) / logits.numel() for gradient in (gradients or {}).values()]
        if any(abs(gain - 1) > 0.02 for gain in gains) and logits.logsumexp(1).abs().max() > 0.02:
            raise UserError(
                f"The model applies an activation or a normalization after {self.classifiers}. Remove it, or undo it "
                "with SegmenterAdapter's `get_logits`, such as get_logits=torch.log for probabilities."
            )
