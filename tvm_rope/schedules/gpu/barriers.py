"""Barriers that TVM's own pass would leave out."""

from collections.abc import Collection

import tvm_ffi
from tvm import s_tir, tirx


def with_barrier(function: tirx.PrimFunc, before: Collection[str]) -> tirx.PrimFunc:
    """All threads of a block meet ahead of the first of the blocks named in `before`."""

    def is_named(stage: tirx.Stmt) -> bool:
        while isinstance(stage, tirx.For):
            stage = stage.body
        return isinstance(stage, s_tir.SBlockRealize) and stage.block.name_hint in before

    def insert(stages: tirx.SeqStmt) -> tirx.Stmt:
        first = next((i for i, stage in enumerate(stages.seq) if is_named(stage)), None)
        if first is None:
            return stages
        barrier = tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))
        return tirx.SeqStmt([*stages.seq[:first], barrier, *stages.seq[first:]])

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.SeqStmt, insert)))
