"""Export, and running from a bundle with no compiler."""

import itertools
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from rocm_hip import Hip, installed
from stored.write import BUNDLES, rope_call
from tiny_models import CONFIGS, gradients, tiny_batch, tiny_model

import tvm_rope
from tvm_rope import Frequencies, cli, exporting, hf, reference
from tvm_rope.ops import Ops, by_device
from tvm_rope.plans.rope import LAYOUTS
from tvm_rope.reference.rope import rope as exact_rope
from tvm_rope.rehearsal import Rehearsal
from tvm_rope.runtime import bundle
from tvm_rope.runtime.launcher import launcher_for
from tvm_rope.spec.entry import EntrySpec
from tvm_rope.spec.kernel import POINTER, evaluate

STORED = Path(__file__).parent / "stored" / "bundle-1"
DEBERTA = {**CONFIGS["deberta-v2 narrow"], "model_type": "deberta-v2"}
ANGLES = Frequencies(8)
PROGRAM = """
import sys, torch, tvm_rope
from tvm_rope.reference import assert_rounded, scores
for ops in (tvm_rope.load(sys.argv[1]), tvm_rope):
    terms = [torch.randn(2, 8, 21, width, requires_grad=True) for width in (21, 16, 16)]
    result = ops.disentangled_scores(*terms, scale=0.5, max_distance=16)
    assert_rounded(result, scores.scores(*terms, 0.5, 16), 8)
    result.backward(grad := torch.randn_like(result))
    for term, exact in zip(terms, scores.gradients(grad, 16, 0.5, 16)):
        assert_rounded(term.grad, exact, 32)
assert "tvm" not in sys.modules
"""


def training_step(ops, q):
    rotated, _ = ops.rope(q, None, ANGLES, 5)
    return rotated, torch.autograd.grad(rotated, q, q.detach())[0]


def assert_rotates(ops, q):
    rotated, _ = ops.rope(q, None, ANGLES, 5)
    reference.assert_rounded(rotated, exact_rope(q, ANGLES, 5), 4)


def command_in(error):
    return shlex.split(str(error.value).partition(" with: ")[2])[1:]


@pytest.fixture
def small(tmp_path):
    tvm_rope.export("llvm", out=tmp_path / "small", calls=lambda ops: ops.rope(*rope_call()))
    return tmp_path / "small"


def edit_manifest(folder, **changes):
    path = folder / bundle.MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_bundle_runs_forward_and_back_and_the_error_says_what_to_add(backend, tmp_path):
    example = torch.zeros(1, 2, 8, requires_grad=True)
    tvm_rope.export(backend.target, out=tmp_path, calls=lambda ops: training_step(ops, example))
    ops, q = tvm_rope.load(tmp_path), backend.randn(37, 2, 8).requires_grad_()
    rotated, gradient = training_step(ops, q)
    reference.assert_rounded(rotated, exact_rope(q, ANGLES, 5), 4)
    reference.assert_rounded(gradient, exact_rope(q, ANGLES, 5, adjoint=True), 4)
    assert [used.source for used in ops.schedules()] == ["hand", "hand"]

    half = q.detach().half()
    with pytest.raises(ValueError, match=r"no rope kernel .* is float16, not float32") as error:
        ops.rope(half, None, ANGLES, 5)
    assert cli.main(command_in(error)) == 0
    for array in (half, q):
        assert_rotates(tvm_rope.load(tmp_path), array)


def test_a_models_bundle_trains_without_tvm_or_a_c_compiler(tmp_path):
    config, out = tmp_path / "config.json", tmp_path / "bundle"
    config.write_text(json.dumps(DEBERTA))
    assert cli.main(["export", "--target", "llvm", "--config", str(config), "--out", str(out)]) == 0
    bare = {"PATH": "", "TVM_ROPE_CACHE": str(tmp_path / "cache"), "TVM_ROPE_BUNDLE": str(out)}
    subprocess.run([sys.executable, "-c", PROGRAM, out], env=os.environ | bare, check=True)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("target", ["llvm", "cuda"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_covers_all_that_its_patched_model_calls(name, target, monkeypatch):
    model, rehearsal = hf.patch(tiny_model(name)).bfloat16(), Rehearsal(target)
    monkeypatch.setattr(by_device, "_executor", rehearsal)
    batch = tiny_batch(name)
    if name == "qwen2_vl":  # a config describes the language model only
        batch = tiny_batch("llama")
    gradients(model, batch)
    with torch.no_grad():
        for size in (slice(None), slice(1)):
            model(**{key: value[size] for key, value in batch.items()})
            model(input_ids=batch["input_ids"][size, :1])
    exported = exporting._wanted(target, model.config, "bfloat16", None, ())
    assert {plan.spec for plan in rehearsal.plans} - {spec for spec, _ in exported} == set()
    assert len({plan.spec for plan in rehearsal.plans}) >= 2


@pytest.mark.parametrize("target", BUNDLES)
def test_a_config_covers_direct_calls_in_every_layout_and_size(target):
    config = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    ops, frequencies = Ops(rehearsal := Rehearsal(target)), Frequencies.from_config(config)
    for layout, batch, length, inplace in itertools.product(LAYOUTS, (1, 2), (1, 7), (False, True)):
        sizes = {"t": length, "b": batch, "s": length, "h": 8, "d": 64}
        qkv = torch.zeros([sizes[axis] for axis in layout], dtype=torch.float16)
        q, k, _ = qkv.split([4, 2, 2], layout.index("h"))
        for angles in (frequencies, frequencies.table(16, like=q)):
            for positions in (3, torch.arange(length)):
                ops.rope(q, k, angles, positions, layout=layout, inplace=inplace)
    exported = exporting._wanted(target, config, torch.float16, None, ())
    assert {plan.spec for plan in rehearsal.plans} <= {spec for spec, _ in exported}


def test_torch_compile_keeps_to_the_bundle(small):
    ops = tvm_rope.load(small)
    compiled = torch.compile(lambda q: ops.rope(q, None, ANGLES, 5)[0], backend="eager")
    q = torch.randn(3, 2, 8)
    reference.assert_rounded(compiled(q), exact_rope(q, ANGLES, 5), 4)
    assert len(ops.schedules()) == 1
    with pytest.raises(ValueError, match="no rope kernel"):
        compiled(q.double())


@pytest.mark.parametrize("target", ["cuda", "rocm", "vulkan"])
def test_export_with_an_arch_needs_no_device(target, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "launcher_for", None)
    tvm_rope.export(
        target, arch=BUNDLES[target], out=tmp_path, calls=lambda ops: ops.rope(*rope_call())
    )
    stored = bundle.Bundle(tmp_path)
    assert stored.kernels.keys() == bundle.Bundle(STORED / target).kernels.keys()
    if target != "vulkan":
        assert stored(EntrySpec(), target, stored.arch).code.startswith(b"\x7fELF")


def test_vulkans_kernel_for_arrays_beyond_one_binding_can_be_added(tmp_path):
    shutil.copytree(STORED / "vulkan", tmp_path, dirs_exist_ok=True)
    spec, _ = bundle.parse_kernel_name(next(iter(bundle.Bundle(tmp_path).kernels)))
    paged = "generic:134217728:q=2:q_out=2"
    with pytest.raises(ValueError, match="variant") as error:
        bundle.Bundle(tmp_path)(spec, "vulkan", paged)
    assert cli.main(command_in(error)) == 0
    stored = bundle.Bundle(tmp_path)
    assert stored(spec, "vulkan", paged) != stored(spec, "vulkan", "generic")


def test_the_wrong_hardware_is_told_what_to_export(small, monkeypatch):
    advice = "is for rocm gfx942.* --target rocm --arch gfx1100"
    with installed(Hip("gfx1100")), pytest.raises(RuntimeError, match=advice):
        tvm_rope.load(STORED / "rocm")
    with pytest.raises(RuntimeError, match="--target cuda --arch sm_80"):
        bundle.Bundle(small)(EntrySpec(), "cuda", "sm_80")
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(RuntimeError, match="on a host that is riscv64"):
        tvm_rope.load(small)


def test_a_bundle_holds_one_architecture(small):
    before = sorted(small.iterdir())
    with pytest.raises(ValueError, match="expected another folder for cuda sm_90"):
        tvm_rope.export("cuda", arch="sm_90", out=small, calls=lambda ops: ops.rope(*rope_call()))
    assert sorted(small.iterdir()) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder, kernel: kernel.write_bytes(kernel.read_bytes()[:-1]), "checksum"),
        (
            lambda folder, kernel: shutil.copy(next(STORED.glob("rocm/*.kernel")), kernel),
            "checksum",
        ),
        (lambda folder, kernel: kernel.unlink(), "is damaged"),
        (lambda folder, kernel: (folder / bundle.MANIFEST).write_text("{"), "is damaged"),
        (lambda folder, kernel: edit_manifest(folder, kernels=[{}]), "is damaged"),
        (lambda folder, kernel: edit_manifest(folder, target="tpu"), "is damaged"),
        (lambda folder, kernel: edit_manifest(folder, format=99), "has format 99"),
        (lambda folder, kernel: shutil.rmtree(folder), "expected a folder that `tvm-rope export`"),
    ],
)
def test_a_damaged_bundle_is_refused(small, damage, message):
    damage(small, next(small.glob("*.kernel")))
    with pytest.raises(ValueError, match=message):
        tvm_rope.load(small)


@pytest.mark.parametrize("target", BUNDLES)
def test_todays_planner_fits_the_kernels_of_format_1(target):
    rehearsal = Rehearsal(target)
    Ops(rehearsal).rope(*rope_call())
    (plan,) = rehearsal.plans
    kernel = bundle.Bundle(STORED / target)(plan.spec, target, BUNDLES[target])
    for launch in kernel.regime_for(plan.work).launches:
        for kind, value in launch.arguments:
            if kind == POINTER:
                assert value in {"q", *plan.fresh, *plan.constants}
            else:
                assert np.isfinite(evaluate(value, {**plan.scalars, "offset": 5}))


def test_a_bundle_of_format_1_still_runs(backend):
    launcher, arch = launcher_for(backend.target), BUNDLES[backend.target]
    here = launcher.arch((launcher.device_types[0], 0))
    if platform.machine() != "x86_64" or (backend.device == "cuda" and here != arch):
        pytest.skip(f"the example is for {arch} on x86-64")
    assert_rotates(tvm_rope.load(STORED / backend.target), backend.randn(37, 2, 8))
