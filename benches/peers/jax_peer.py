"""Times a jitted JAX training step on the `cnn` or `gpt` workload and prints one JSON line.

The models, the batches and the optimizer are those of `lightning_peer.py`.
The weights and moments are donated.
"""

import argparse
import functools
import gzip
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

WARMUP, CONTEXT, WIDTH, HEADS = 5, 128, 256, 4
rng = np.random.default_rng(0)


def layer(inputs: int, outputs: int, *kernel: int) -> tuple[Any, Any]:
    bound = (inputs * int(np.prod(kernel))) ** -0.5
    weight, bias = (rng.uniform(-bound, bound, shape) for shape in [(*kernel, inputs, outputs), (outputs,)])
    return jnp.asarray(weight, jnp.float32), jnp.asarray(bias, jnp.float32)


def dense(parameters: Any, x: Any) -> Any:
    return x @ parameters[0] + parameters[1]


def cnn(parameters: Any, x: Any) -> Any:
    for weight, bias in parameters[:2]:
        x = jax.lax.conv_general_dilated(
            x, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        window = (1, 2, 2, 1)
        x = jax.nn.relu(jax.lax.reduce_window(x + bias, -jnp.inf, jax.lax.max, window, window, "VALID"))
    return dense(parameters[3], jax.nn.relu(dense(parameters[2], x.reshape(len(x), -1))))


def norm(parameters: Any, x: Any) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * parameters[0] + parameters[1]


def gpt(parameters: Any, tokens: Any) -> Any:
    embedding, positions, blocks, head = parameters
    x = embedding[tokens] + positions
    for first_norm, projections, output, second_norm, inner, outer in blocks:
        seen = norm(first_norm, x)
        query, key, value = (dense(each, seen).reshape(len(x), CONTEXT, HEADS, -1) for each in projections)
        x += dense(output, jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape))
        x += dense(outer, jax.nn.gelu(dense(inner, norm(second_norm, x)), approximate=False))
    return dense(head, x)


def build(workload: str, data: Path) -> tuple[Callable[[Any, Any], Any], Any, Any, Any, int]:
    """The forward pass, its parameters, the inputs, the targets and the batch size."""
    if workload == "cnn":
        images, labels = (
            np.frombuffer(gzip.decompress((data / name).read_bytes()), np.uint8, offset=header)
            for name, header in [("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8)]
        )
        layers = [layer(1, 32, 3, 3), layer(32, 64, 3, 3), layer(3136, 128), layer(128, 10)]
        return cnn, layers, images.reshape(-1, 28, 28, 1) / np.float32(255), labels.astype(np.int32), 64

    def block() -> Any:
        first, second = ((jnp.ones(WIDTH), jnp.zeros(WIDTH)) for _ in range(2))
        *projections, output = (layer(WIDTH, WIDTH) for _ in range(4))
        return first, projections, output, second, layer(WIDTH, 4 * WIDTH), layer(4 * WIDTH, WIDTH)

    text = np.frombuffer(data.read_bytes(), np.uint8).astype(np.int32)
    used = (len(text) - 1) // CONTEXT * CONTEXT
    tables = [jnp.asarray(rng.normal(size=(rows, WIDTH)), jnp.float32) for rows in (256, CONTEXT)]
    parameters = (*tables, [block() for _ in range(4)], layer(WIDTH, 256))
    return gpt, parameters, text[:used].reshape(-1, CONTEXT), text[1 : used + 1].reshape(-1, CONTEXT), 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["cnn", "gpt"])
    parser.add_argument("--data", type=Path, required=True, help="the Fashion-MNIST folder, or a text file")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--no-ynnpack", action="store_true", help="multiply with Eigen, as the plugin does")
    args = parser.parse_args()
    if args.no_ynnpack:
        os.environ["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
    if args.steps < 1:
        parser.error(f"--steps {args.steps} leaves nothing to time; give 1 or more")
    forward, parameters, inputs, targets, batch = build(args.workload, args.data)
    optimizer = optax.adamw(1e-3, weight_decay=0.01)

    def loss_of(parameters: Any, x: Any, y: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(forward(parameters, x), y).mean()

    def train(parameters: Any, state: Any, x: Any, y: Any) -> tuple[Any, Any, Any]:
        loss, gradients = jax.value_and_grad(functools.partial(loss_of, x=x, y=y))(parameters)
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state, loss

    step, state = jax.jit(train, donate_argnums=(0, 1)), optimizer.init(parameters)
    marks: list[float] = []
    for count, rows in enumerate(rng.integers(len(inputs), size=(WARMUP + args.steps, batch)), 1):
        parameters, state, loss = step(parameters, state, inputs[rows], targets[rows])
        if count in (WARMUP, WARMUP + args.steps):
            jax.block_until_ready(parameters)
            marks.append(time.perf_counter())
    print(json.dumps({"ms_per_step": (marks[1] - marks[0]) / args.steps * 1e3, "last_loss": float(loss)}))


if __name__ == "__main__":
    main()
