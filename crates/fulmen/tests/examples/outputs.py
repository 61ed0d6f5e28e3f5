"""Loads a safetensors file strictly into a PyTorch model, and prints its outputs for a fixed input.

Usage: outputs.py mixed|packed FILE
"""

import json
import sys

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


def packed(file: str) -> Tensor:
    model = nn.ModuleDict(
        {
            "attention": nn.MultiheadAttention(4, 2, batch_first=True),
            "lstm": nn.LSTM(4, 3, batch_first=True),
            "both_ways": nn.LSTM(3, 2, batch_first=True, bidirectional=True),
            "gru": nn.GRU(4, 4, batch_first=True),
            "instance_norm": nn.InstanceNorm1d(5, affine=True),
            "prelu": nn.PReLU(5),
            "by_column": nn.Linear(4, 4),
        }
    ).eval()
    model.load_state_dict(load_file(file), strict=True)
    x = torch.arange(40.0).sin().view(2, 5, 4)
    x = model["attention"](x, x, x)[0] + x
    for name in ("lstm", "both_ways", "gru"):
        x = model[name](x)[0]
    for name in ("instance_norm", "prelu", "by_column"):
        x = model[name](x)
    return x


if __name__ == "__main__":
    outputs = {"mixed": mixed, "packed": packed}[sys.argv[1]](sys.argv[2])
    print(json.dumps(outputs.flatten().tolist()))
