"""Loads a safetensors file strictly into a PyTorch model, and prints its outputs for a fixed input.

Usage: outputs.py mixed|resnet18 FILE
"""

import json
import sys
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn


def mixed(file: str) -> Tensor:
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(10, 6),
            "conv": nn.Conv2d(1, 3, (2, 3)),
            "batch_norm": nn.BatchNorm2d(3),
            "layer_norm": nn.LayerNorm(4),
            "square": nn.Linear(4, 4),
            "output": nn.Linear(48, 2),
        }
    ).eval()
    model.load_state_dict(load_file(file), strict=True)
    x = model["embedding"](torch.arange(10).view(2, 5)).unsqueeze(1)
    for name in ("conv", "batch_norm", "layer_norm", "square"):
        x = model[name](x)
    return model["output"](x.flatten(1))


def block(inputs: int, outputs: int) -> Any:
    stride = outputs // inputs
    shortcut = [nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)]
    return nn.ModuleDict(
        {
            "conv1": nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            "bn1": nn.BatchNorm2d(outputs),
            "conv2": nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            "bn2": nn.BatchNorm2d(outputs),
            "downsample": nn.Sequential(*shortcut) if stride == 2 else nn.Identity(),
        }
    )


def resnet18(file: str) -> Tensor:
    widths = [64, 64, 128, 256, 512]
    layers = {
        f"layer{n}": nn.ModuleList([block(widths[n - 1], widths[n]), block(widths[n], widths[n])])
        for n in range(1, 5)
    }
    ends = {
        "conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        "bn1": nn.BatchNorm2d(64),
        "fc": nn.Linear(512, 1000),
    }
    model = nn.ModuleDict(ends | layers).eval()
    model.load_state_dict(load_file(file), strict=True)

    x = (torch.arange(3 * 96 * 96) % 251 / 125 - 1).view(1, 3, 96, 96)
    x = nn.functional.max_pool2d(model["bn1"](model["conv1"](x)).relu(), 3, 2, 1)
    for layer in layers.values():
        for part in layer:
            inner = part["bn1"](part["conv1"](x)).relu()
            x = (part["bn2"](part["conv2"](inner)) + part["downsample"](x)).relu()
    return model["fc"](x.mean((2, 3)))


if __name__ == "__main__":
    outputs = {"mixed": mixed, "resnet18": resnet18}[sys.argv[1]](sys.argv[2])
    print(json.dumps(outputs.flatten().tolist()))
