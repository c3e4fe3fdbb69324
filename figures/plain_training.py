"""Users' models for `user_models.py`: three libraries' networks, their data, and a plain loop. It uses no csslib."""

import re
from dataclasses import dataclass

import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.segmentation import LRASPP
from transformers import ResNetConfig, UperNetConfig, UperNetForSemanticSegmentation

FAMILIES = ("lraspp", "fpn", "upernet")
WIDTH, HEIGHT = 128, 96
IGNORE_INDEX = 255
BACKBONE = "resnet18.tv_in1k"
DECODER_CHANNELS = 64


@dataclass
class Dataset:
    names: str  # in the model's order: the new class is last
    label_ids: tuple  # the id in the masks of each name
    directories: tuple  # of the training images and masks, then of the test images and masks


DATASETS = {
    "camvid": Dataset(
        "unlabelled,sky,building,pole,road,pavement,tree,sign,fence,pedestrian,bicyclist,car",
        (11, 0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 8),
        ("train", "trainannot", "val", "valannot"),
    ),
    "suim": Dataset(
        "background,reef,sea floor,plant,fish,wreck,robot,diver",
        (0, 1, 2, 3, 4, 5, 7, 6),
        ("train/images", "train/masks", "val/images", "val/masks"),
    ),
}


def read_pairs(image_directory, mask_directory, label_ids):
    lookup = np.full(256, IGNORE_INDEX, np.uint8)
    lookup[list(label_ids)] = range(len(label_ids))
    paths = sorted(image_directory.glob("*.jpg"))
    images = [Image.open(path).convert("RGB").resize((WIDTH, HEIGHT), Image.BILINEAR) for path in paths]
    masks = [Image.open(mask_directory / f"{path.stem}.png").resize((WIDTH, HEIGHT), Image.NEAREST) for path in paths]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), torch.from_numpy(lookup[np.stack(masks)])


def load_splits(root, name):
    """Return uint8 (images, labels) by split: all, old, new, tuning and test."""
    dataset = DATASETS[name]
    directories = [root / name / directory for directory in dataset.directories]
    images, labels = read_pairs(*directories[:2], dataset.label_ids)
    new_class = len(dataset.label_ids) - 1
    area = (labels == new_class).float().mean((1, 2))
    fold = torch.arange(len(images)) % 7
    is_training = fold != 0
    is_old = is_training & (fold != 3 if name == "camvid" else area == 0)
    is_new = is_training & ~is_old & (area > 0.01)
    splits = {
        "all": (images[is_training], labels[is_training]),
        "old": (images[is_old], labels[is_old].masked_fill(labels[is_old] == new_class, 0)),
        "new": (images[is_new], (labels[is_new] == new_class).to(torch.uint8) * new_class),
        "tuning": (images[~is_training], labels[~is_training]),
        "test": read_pairs(*directories[2:], dataset.label_ids),
    }
    if name == "camvid":  # unlabelled pixels are not scored
        for split in ("tuning", "test"):
            splits[split][1][splits[split][1] == 0] = IGNORE_INDEX
    return splits


def rename_resnet_key(key):
    """Translate a key of timm's ResNet to transformers'."""
    parts = {"conv": "convolution", "bn": "normalization"}
    key = re.sub(r"^(conv|bn)1", lambda match: f"embedder.embedder.{parts[match[1]]}", key)
    key = re.sub(r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers", key)
    key = re.sub(r"\.(conv|bn)(\d)", lambda match: f".layer.{int(match[2]) - 1}.{parts[match[1]]}", key)
    return key.replace("downsample.0", "shortcut.convolution").replace("downsample.1", "shortcut.normalization")


def build_model(family, num_classes):
    """Build a library's own model on ImageNet's ResNet-18, and return it with its backbone."""
    resnet = timm.create_model(BACKBONE, pretrained=True, num_classes=0)
    if family == "lraspp":
        model = LRASPP(IntermediateLayerGetter(resnet, {"layer2": "low", "layer4": "high"}), 128, 512, num_classes)
        return model, model.backbone
    if family == "fpn":
        widths = dict.fromkeys(["decoder_pyramid_channels", "decoder_segmentation_channels"], DECODER_CHANNELS)
        model = smp.FPN("resnet18", encoder_weights=None, classes=num_classes, **widths)
        model.encoder.load_state_dict(resnet.state_dict())
        return model, model.encoder
    config = ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], out_indices=[1, 2, 3, 4]
    )
    model = UperNetForSemanticSegmentation(
        UperNetConfig(
            backbone_config=config, hidden_size=DECODER_CHANNELS, use_auxiliary_head=False, num_labels=num_classes
        )
    )
    model.backbone.load_state_dict({rename_resnet_key(key): value for key, value in resnet.state_dict().items()})
    return model, model.backbone


def normalize(images):
    return ((images.float() - 115) / 58).contiguous(memory_format=torch.channels_last)


def get_logits(output):
    return output if torch.is_tensor(output) else output["out" if "out" in output else "logits"]


def augment(images, labels):
    """Zoom each image in by up to 1.4 at a random position, and flip half of them."""
    scale = torch.empty(len(images), 1, 1).uniform_(0.7, 1)
    affine = torch.cat([scale * torch.eye(2), (1 - scale) * torch.empty(len(images), 2, 1).uniform_(-1, 1)], 2)
    affine[:, 0, 0] *= torch.randn(len(images)).sign()
    grid = F.affine_grid(affine, images.shape, align_corners=False)
    images = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
    labels = F.grid_sample(labels[:, None].float(), grid, "nearest", "border", align_corners=False)
    return images, labels[:, 0].long()


def train_model(model, backbone, images, labels, iterations=320, batch_size=12, lr=3e-3):
    """The plain loop: class-weighted cross-entropy, AdamW and a one-cycle schedule. All parameters are trained."""
    class_weights = labels[labels != IGNORE_INDEX].bincount().float() ** -0.25
    decoder_parameters = [value for value in model.parameters() if value not in set(backbone.parameters())]
    groups = [{"params": backbone.parameters()}, {"params": decoder_parameters}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [lr / 8, lr], total_steps=iterations, pct_start=0.1)
    model.train().to(memory_format=torch.channels_last)
    for indices in torch.randint(len(labels), (iterations, batch_size)):
        batch_images, batch_labels = augment(images[indices], labels[indices])
        logits = get_logits(model(normalize(batch_images)))
        optimizer.zero_grad()
        F.cross_entropy(logits, batch_labels, class_weights, ignore_index=IGNORE_INDEX).backward()
        optimizer.step()
        scheduler.step()
    optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def predict_masks(model, images):
    return torch.cat([get_logits(model(normalize(batch))).argmax(1) for batch in images.split(16)])
