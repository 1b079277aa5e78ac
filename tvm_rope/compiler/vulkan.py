"""Vulkan code: WGSL from TVM's WebGPU code generator, which wgpu turns into SPIR-V."""

import re
from collections.abc import Mapping

import tvm
from tvm import tirx
from tvm.target import Target
from tvm.tirx.build import codegen_build

from ..spec import ITEMSIZE
from ..spec.kernel import Launch
from ..spec.vulkan import MISSING_DTYPES, Shader, ShaderArray, Variant, shaders_to_bytes
from ..te.builder import Buffer
from .lowering import formula, lower_for_gpu
from .vulkan_legalize import Legalizer
from .vulkan_memory import LANE, Memory

# The launcher compares a shader's needs with the adapter's own limits.
_TARGET = {"kind": "webgpu", "max_num_threads": 1024, "max_shared_memory_per_block": 1 << 30}
_finish_device = tirx.get_tir_pipeline("s_tir")[2]


def generate(
    functions: Mapping[str, tirx.PrimFunc], aliases: Mapping[str, str], arch: str
) -> tuple[bytes, list[list[Launch]]]:
    target, variant = Target(_TARGET), Variant.parse(arch)
    buffers = {name: _buffers(function) for name, function in functions.items()}
    module, launches = lower_for_gpu(functions, aliases, target)
    # The last passes come first, since they would paste every named value back in.
    module = _finish_device()(module)
    shaders = {
        launch.function: _shader(module[launch.function], buffers[name], variant, target)
        for name, each in zip(functions, launches, strict=True)
        for launch in each
    }
    return shaders_to_bytes(shaders), launches


def _buffers(function: tirx.PrimFunc) -> dict[str, Buffer]:
    buffers = {it.name: it for it in function.params if isinstance(it.ty, tirx.BufferType)}
    for name, buffer in buffers.items():
        if str(buffer.dtype) in MISSING_DTYPES:
            raise TypeError(
                f"{name} has dtype {buffer.dtype}, which the vulkan target does not have; "
                "use float32"
            )
    return buffers


def _shader(
    kernel: tirx.PrimFunc, buffers: Mapping[str, Buffer], variant: Variant, target: Target
) -> Shader:
    alignments = {name: int(buffer.data_alignment) for name, buffer in buffers.items()}
    legal = Legalizer(kernel, alignments, variant)
    module = tvm.IRModule({str(kernel.attrs["global_symbol"]): legal.function})
    source = codegen_build(module, target).inspect_source()
    source = re.sub(rf"{LANE}\(([^,]+), (\w+)\)", r"\1[\2]", source)
    bindings = [memory for memory in legal.arrays.values() for _ in memory.pages]
    for number, memory in enumerate(bindings):
        if memory.atomic:
            source = _declare_atomic(source, number)
    arrays = {name: _describe(buffers[name], memory) for name, memory in legal.arrays.items()}
    return Shader(source, variant.arch, arrays, legal.shared_bytes)


def _declare_atomic(source: str, binding: int) -> str:
    """WGSL makes atomicity part of an array's type, which TIR has no way to say."""
    declaration = rf"(@binding\({binding}\) var<storage, )\w+(> \w+ : array<)u32"
    return re.sub(declaration, r"\1read_write\2atomic<u32>", source)


def _describe(buffer: Buffer, memory: Memory) -> ShaderArray:
    itemsize = ITEMSIZE[str(buffer.dtype)]
    return ShaderArray(
        shape=[formula(extent) for extent in buffer.shape],
        itemsize=itemsize,
        lanes=memory.alignment // itemsize,
        contiguous=isinstance(buffer.strides[-1], tirx.IntImm),
        read=bool(memory.loads),
        written=bool(memory.stores),
    )
