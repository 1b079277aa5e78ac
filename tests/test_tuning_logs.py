"""Which record a kernel follows, and what happens to records that cannot be trusted."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tvm_rope
from tvm_rope import reference
from tvm_rope.reference.rope import rope as exact_rope
from tvm_rope.runtime import logs, tuned
from tvm_rope.runtime.launcher import launcher_for
from tvm_rope.runtime.spec_json import decode, encode, spell
from tvm_rope.schedules.cpu import rope as rule
from tvm_rope.te import rope as definition
from tvm_rope.tuning import bench
from tvm_rope.tuning.fingerprint import fingerprint, matches
from tvm_rope.tuning.task import Trial, plan_of
from tvm_rope.usage import tuned_calls

ARCH = launcher_for("llvm").arch(("cpu", 0))
SHIPPED = logs.SHIPPED
ANGLES = tvm_rope.Frequencies(16)
Q, IDS = np.random.default_rng(0).standard_normal((5, 2, 16), np.float32), np.arange(5)
PROGRAM = """
import sys, numpy as np, tvm_rope
q = np.ones((5, 2, 16), np.float32)
tvm_rope.rope(q, None, tvm_rope.Frequencies(16), np.arange(5))
print(tvm_rope.ops.__file__, "tvm" in sys.modules)
"""


def schedule(ops, ids=IDS, **options):
    """What a call used, once its result is known to be right."""
    rotated, _ = ops.rope(Q, None, ANGLES, ids, **options)
    reference.assert_rounded(rotated, exact_rope(Q, ANGLES, ids, **options), 4)
    return ops.schedules()[-1]


@pytest.fixture(scope="module")
def hand():
    return schedule(tvm_rope.build("llvm"))


@pytest.fixture
def folders(tmp_path, monkeypatch):
    user, shipped = tmp_path / "user", tmp_path / "shipped"
    user.mkdir()
    shipped.mkdir()
    monkeypatch.setenv("TVM_ROPE_LOGS", str(user))
    monkeypatch.setattr(logs, "SHIPPED", shipped)
    return user, shipped


def record_in(folder, hand, thread_bytes, **changes):
    regimes = {0: hand.regimes[0] | {"thread_bytes": thread_bytes}}
    record = {
        "kernel": encode(hand.spec),
        "call": "a test",
        "regimes": list(regimes.items()),
        "fingerprint": fingerprint(hand.spec, "llvm", ARCH, regimes),
    }
    path = logs.winners_path(folder, "llvm", ARCH)
    logs.replace(path, record | changes)
    return path


def followed(**options):
    used = schedule(tvm_rope.build("llvm", **options))
    return used.source, used.regimes[0]["thread_bytes"]


def test_user_logs_come_before_shipped_ones_and_those_before_the_hand(folders, hand, tmp_path):
    user, shipped = folders
    assert followed()[0] == "hand"
    record_in(shipped, hand, 1000)
    assert followed() == ("shipped", 1000)
    record_in(user, hand, 2000)
    assert followed() == ("user", 2000)
    path = record_in(user, hand, 1000)
    assert followed() == ("user", 1000) and len(logs.read(path)) == 1
    assert followed(log_dir=tmp_path) == ("shipped", 1000)
    record_in(user, hand, 1000, regimes=None)
    assert followed()[0] == "hand"


def test_a_record_serves_the_backward_pass_and_narrow_ids_but_no_other_call(folders, hand):
    record_in(folders[0], hand, 1000)
    ops = tvm_rope.build("llvm")
    assert schedule(ops, IDS.astype(np.int32), adjoint=True).source == "user"
    assert schedule(ops, style="gptj").source == "hand"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda line: line[:-40], "is damaged"),
        (lambda line: line.replace(b"2000", b"2001"), "is damaged"),
        (lambda line: b"\xff\x00" * 9, "is damaged"),
        (lambda line: b"[1, 2]", "is damaged"),
        (lambda line: line.replace(b'"format":1', b'"format":9'), "has format 9"),
    ],
)
def test_a_damaged_record_is_reported_and_skipped(folders, hand, damage, message):
    record_in(folders[1], hand, 1000)
    path = record_in(folders[0], hand, 2000)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(RuntimeWarning, match=f"line 1 of {path} {message}"):
        assert followed() == ("shipped", 1000)


def test_tuning_again_drops_damaged_lines_and_keeps_those_of_later_releases(folders, hand):
    path = logs.winners_path(folders[0], "llvm", ARCH)
    path.write_bytes(b'junk\n{"format":9}\n')
    record_in(folders[0], hand, 1000)
    assert [json.loads(line)["format"] for line in path.read_bytes().splitlines()] == [9, 1]


@pytest.mark.parametrize("changes", [{"fingerprint": "0" * 16}, {"regimes": [[0, {"gone": 1}]]}])
def test_a_record_of_another_definition_is_reported_and_skipped(folders, hand, changes):
    record_in(folders[0], hand, 1000, **changes)
    for _ in range(2):  # the second time, the verdict comes from the cache
        with pytest.warns(RuntimeWarning, match="has changed since .* recorded a test"):
            assert followed()[0] == "hand"


def test_the_fingerprint_follows_the_arithmetic(hand, monkeypatch):
    before = fingerprint(hand.spec, "llvm", ARCH, hand.regimes)
    other = decode(encode(hand.spec) | {"adjoint": True})
    monkeypatch.setattr(rule, "define", lambda _, *rest: definition.define(other, *rest))
    assert not matches(before, hand.spec, "llvm", ARCH, hand.regimes)


def test_a_record_survives_comments_and_a_warm_process_does_not_import_tvm(folders, hand, tmp_path):
    package = shutil.copytree(Path(tvm_rope.__file__).parent, tmp_path / "tvm_rope")
    for path in (package / "te/rope.py", package / "schedules/cpu/rope.py"):
        path.write_text("# A new comment.\n\n" + path.read_text())
    record_in(package / "tuning_logs", hand, 1000)
    program = "import logging; logging.basicConfig(level='INFO')" + PROGRAM
    environment = os.environ | {"TVM_ROPE_CACHE": str(tmp_path / "cache")}
    for is_cold in (True, False):
        run = subprocess.run(
            [sys.executable, "-c", program],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )
        assert run.stdout.split() == [str(package / "ops.py"), str(is_cold)]
        assert "rope uses the shipped schedule" in run.stderr


def test_a_missing_log_dir_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"log_dir is .* expected a folder"):
        tvm_rope.build("llvm", log_dir=tmp_path / "typo")


def test_a_log_of_format_1_still_opens():
    """Its records are found. Whether they still describe today's kernels is another matter."""
    folder = Path(__file__).parent / "stored" / "logs-1"
    calls = tuned_calls({"num_attention_heads": 2, "head_dim": 16}, None)
    names = [encode(plan_of(call, (1, 1), "llvm").spec) for call in calls]
    winners = logs.read(logs.winners_path(folder, "llvm", "x86-64"))
    assert [record["kernel"] for record in winners if record["kernel"] in names]
    assert all(min(tuned.regimes_of(it)) == 0 for it in winners if it["regimes"])
    trials = logs.read(logs.trials_path(folder, "llvm", "x86-64"))
    assert len(trials) == 6 and all(trial.keys() >= set(Trial._fields) for trial in trials)


def shipped_calls(target):
    calls = tuned_calls(sorted((SHIPPED / "configs").glob("*.json")), None)
    return {plan_of(call, call.LADDER[0], target).spec: call for call in calls}


@pytest.mark.parametrize(("target", "arch"), [("cuda", "sm_90"), ("llvm", "x86-64-v4-bf16")])
def test_the_shipped_logs_are_current(target, arch):
    """After a change to a kernel, `python -m benchmarks.tuning --record TARGET` renews them."""
    records = {
        spell(it["kernel"]): it for it in logs.read(logs.winners_path(SHIPPED, target, arch))
    }
    specs = {spell(encode(spec)): spec for spec in shipped_calls(target)}
    assert records.keys() == specs.keys()
    for name, record in records.items():
        if record["regimes"]:
            regimes = tuned.regimes_of(record)
            assert matches(record["fingerprint"], specs[name], target, arch, regimes), record[
                "call"
            ]
    assert sum(path.stat().st_size for path in SHIPPED.rglob("*")) < 300_000


def test_the_shipped_kernels_match_the_reference(backend):
    target = backend.target
    arch, _ = bench.describe(target, None)
    if not logs.winners_path(SHIPPED, target, arch).exists():
        pytest.skip(f"no logs are shipped for {target} {arch}")
    for spec, call in shipped_calls(target).items():
        kernel = tuned.TunedKernels()(spec, target, arch)
        bench.check(bench.Subject(call, spec, target, arch), kernel)
