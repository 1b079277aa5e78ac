"""Writes the examples of the current formats. Those of earlier formats are never rewritten.

python tests/stored/write.py
"""

from pathlib import Path

import numpy as np

import tvm_rope
from tvm_rope.runtime import bundle, logs

HERE = Path(__file__).parent
BUNDLES = {"llvm": "x86-64", "cuda": "sm_90", "rocm": "gfx942", "vulkan": "generic"}


def rope_call(array=np.asarray):
    q = np.random.default_rng(0).standard_normal((3, 2, 8), np.float32)
    return array(q), None, tvm_rope.Frequencies(8), 5


def main():
    for target, arch in BUNDLES.items():
        out = HERE / f"bundle-{bundle.FORMAT}" / target
        if not out.exists():
            tvm_rope.export(target, arch=arch, out=out, calls=lambda ops: ops.rope(*rope_call()))
    if not (log_dir := HERE / f"logs-{logs.FORMAT}").exists():
        config = {"num_attention_heads": 2, "head_dim": 16}
        tvm_rope.tune({"kind": "llvm", "mcpu": "x86-64"}, config, trials=2, log_dir=log_dir)
        (log_dir / ".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
