"""Other ways to rotate q and k. Each takes a `Batch` and returns a call that gives the pair."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tvm_rope.reference import values

from .timing import Call


class Batch(NamedTuple):
    q: Tensor
    k: Tensor
    cos_sin: Tensor
    positions: Tensor


def memory_limit(moved_bytes: int, device: str) -> Call:
    """An in-place `neg_` that reads and writes this many bytes in all."""
    return torch.ones(max(moved_bytes // 8, 1), device=device).neg_


def assert_near(name: str, result: Tensor, exact: np.ndarray) -> None:
    """Loose enough for peers that compute in 16 bits, and far tighter than any wrong formula."""
    error = np.linalg.norm(values(result).reshape(exact.shape) - exact) / np.linalg.norm(exact)
    assert error < 2**-6, f"{name} is off by {error:.1e}"


def turn(x: Tensor, cos: Tensor, sin: Tensor, style: str = "neox", start: int = 0) -> Tensor:
    """The formula in PyTorch, for `cos` and `sin` of `[..., 1, pairs]`."""
    end = start + 2 * cos.shape[-1]
    part = x[..., start:end].float()
    a, b = part.chunk(2, -1) if style == "neox" else (part[..., ::2], part[..., 1::2])
    halves = (a * cos - b * sin, b * cos + a * sin)
    turned = torch.cat(halves, -1) if style == "neox" else torch.stack(halves, -1).flatten(-2)
    if end - start == x.shape[-1]:
        return turned.to(x.dtype)
    return torch.cat((x[..., :start], turned.to(x.dtype), x[..., end:]), -1)


def formula(q: Tensor, k: Tensor, cos_sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos_sin[positions, None].chunk(2, -1)
    return turn(q, cos, sin), turn(k, cos, sin)


def specialised(function: Call) -> Call:
    """Compiled for exactly the shapes that it meets, which is the fastest that it gets."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def flashinfer(batch: Batch) -> Call:
    from flashinfer.rope import apply_rope_with_cos_sin_cache_inplace as rotate

    q, k, size = batch.q.flatten(1), batch.k.flatten(1), batch.q.shape[-1]
    return lambda: rotate(batch.positions, q, k, size, batch.cos_sin) or (q, k)


def liger(batch: Batch) -> Call:
    """Liger takes no positions, so their rows are gathered beforehand, outside the timing."""
    from liger_kernel.ops.rope import rope_forward

    rows = batch.cos_sin[batch.positions].to(batch.q.dtype).chunk(2, -1)
    cos, sin = (torch.cat((half, half), -1)[None] for half in rows)
    rotate = partial(rope_forward, *(x[None].transpose(1, 2) for x in batch[:2]), cos, sin)
    return lambda: rotate() and batch[:2]


def onnx_runtime(batch: Batch) -> Call:
    """Two RotaryEmbedding nodes, with all inputs and outputs bound in advance."""
    import onnxruntime
    from onnx import helper

    cos, sin = batch.cos_sin.to(batch.q.dtype).chunk(2, -1)
    inputs = {"q": batch.q.flatten(1)[None], "k": batch.k.flatten(1)[None], "cos": cos, "sin": sin}
    arrays = {name: x.contiguous().numpy() for name, x in inputs.items()}
    arrays["ids"] = batch.positions[None].numpy()
    results = {f"{name}_out": np.empty_like(arrays[name]) for name in "qk"}
    nodes = [
        helper.make_node(
            "RotaryEmbedding", [name, "cos", "sin", "ids"], [f"{name}_out"], num_heads=x.shape[1]
        )
        for name, x in zip("qk", batch, strict=False)
    ]
    declared = [
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in group.items()
        ]
        for group in (arrays, results)
    ]
    graph, opset = helper.make_graph(nodes, "rope", *declared), helper.make_opsetid("", 23)
    model = helper.make_model(graph, opset_imports=[opset], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    for name, x in arrays.items():
        binding.bind_cpu_input(name, x)
    for name, x in results.items():
        binding.bind_output(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    return lambda: session.run_with_iobinding(binding) or tuple(results.values())
