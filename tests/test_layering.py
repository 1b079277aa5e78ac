"""Imports point down only, and each layer keeps to its job."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "tvm_rope"
# From the top. A module may import its own layer and those below.
LAYERS = [
    {"__init__", "cli", "compat", "demo", "distributed", "exporting", "hf", "info", "tuning"},
    {"rehearsal", "usage", "workloads"},
    {"ops"},
    {"torch_ops"},
    {"plans", "reference"},
    {"angles", "config", "families", "frequencies", "fused", "positions", "scaling", "slots"},
    {"runtime", "timers"},
    {"compiler"},
    {"schedules"},
    {"te"},
    {"spec", "turns"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
# Made inside a function: the first call that PyTorch must see, and the check of a tuning record.
HAND_OVERS = {("runtime", "torch_ops"), ("runtime", "tuning")}
COMPILING = {"tvm", "compiler", "schedules", "te", "tuning"}


def imports():
    """(importer's layer, what it imports, whether on start-up) for the whole package."""
    for path in PACKAGE.rglob("*.py"):
        parts, tree = path.relative_to(PACKAGE).with_suffix("").parts, ast.parse(path.read_text())
        for node in ast.walk(tree):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            names = [alias.name for alias in node.names]
            if isinstance(node, ast.ImportFrom):
                package = ".".join(["tvm_rope", *parts[:-1]])
                base = resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{base}.{name}" for name in names]
            for root, inner, *_ in (f"{name}.".split(".") for name in names):
                ours = inner if inner in DEPTH else "__init__"
                yield parts[0], ours if root == "tvm_rope" else root, node in tree.body


def test_imports_point_down():
    upward = {
        (importer, imported, at_start)
        for importer, imported, at_start in imports()
        if DEPTH.get(imported, len(LAYERS)) < DEPTH[importer]
    }
    assert upward == {(*pair, False) for pair in HAND_OVERS}


def test_only_the_compiling_layers_import_tvm_on_start_up():
    importers = {it for it, imported, at_start in imports() if at_start and imported in COMPILING}
    assert importers <= COMPILING


def test_definitions_know_no_target_and_no_thread():
    words = re.compile(r'threadIdx|blockIdx|thread_binding|"(cuda|rocm|vulkan|webgpu|llvm)"')
    assert not [path.name for path in PACKAGE.glob("te/*.py") if words.search(path.read_text())]
