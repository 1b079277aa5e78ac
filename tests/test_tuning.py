"""The search, the choice of winners, and whole runs with real processes."""

import dataclasses
import json
import math
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tvm_rope
from tvm_rope import cli, reference
from tvm_rope.reference.rope import rope as exact_rope
from tvm_rope.runtime import logs
from tvm_rope.runtime.cache import cached_kernel
from tvm_rope.runtime.launcher import launcher_for
from tvm_rope.runtime.tuned import regimes_of, serving
from tvm_rope.schedules.cpu import rope as rule
from tvm_rope.spec.kernel import Kernel
from tvm_rope.tuning import bench, remote, tuner
from tvm_rope.tuning.search import Search
from tvm_rope.tuning.task import Task, plan_of
from tvm_rope.tuning.winners import Winners
from tvm_rope.tuning.workers import LocalDevice, WorkerError
from tvm_rope.usage import tuned_calls

CONFIG = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
DEBERTA = {
    "model_type": "deberta-v2",
    "num_attention_heads": 1,
    "hidden_size": 32,
    "relative_attention": True,
    "pos_att_type": "p2c|c2p",
    "position_buckets": 32,
}
ARCH = launcher_for("llvm").arch(("cpu", 0))
CALL = tuned_calls(CONFIG, None)[0]
HAND, SMALL, LARGE = 1 << 17, 1 << 15, 1 << 19


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Children that time two threads on a busy machine would mostly wait."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def three_candidates(monkeypatch):
    monkeypatch.setattr(rule, "choices", lambda *_: {"thread_bytes": [SMALL, LARGE]})
    defaults = rule.defaults
    monkeypatch.setattr(
        rule, "defaults", lambda *about: {0: defaults(*about)[0] | {"thread_bytes": HAND}}
    )


class Imagined:
    """Stands in for the child processes. `cost(thread_bytes, tokens, kernel, rounds)` is a time."""

    def __init__(self, cost):
        self.cost, self.checked, self.total, self.n = cost, [], 0, 0

    def compile(self, requests, tick=None):
        return [self.kernel(*request) for request in requests]

    def kernel(self, spec, target, arch, regimes):
        hand = cached_kernel(spec, target, arch, {0: self.hand})
        chosen = sorted((regimes or {0: self.hand}).items())
        return Kernel(
            hand.code,
            [dataclasses.replace(hand.regimes[0], least_work=w, knobs=k) for w, k in chosen],
        )

    def run(self, function, subject, *rest):
        if function is bench.check:
            return self.checked.append(rest[0])
        heats, rounds = rest
        return [[self.time(heat, it, rounds) for it in heat.kernels] for heat in heats]

    def time(self, heat, kernel, rounds):
        assert kernel in self.checked
        knob = kernel.regime_for(heat.work).knobs["thread_bytes"]
        return 1.0 if knob == HAND else self.cost(knob, heat.size[1], kernel, rounds)

    def tune(self, folder, trials=8):
        task = Task(CALL, "llvm", ARCH, "imagined", folder)
        self.hand = task._hand[0]
        task.resume(logs.read(logs.trials_path(folder, "llvm", ARCH)))
        return tuner._run([task], trials, self, self, tuner.tqdm(disable=True))[0]


def knobs_by_size(record):
    return [serving(regimes_of(record), row["work"])["thread_bytes"] for row in record["sizes"]]


def test_the_model_leads_the_search_to_the_best_candidate_of_each_regime():
    choices = {name: [1, 2, 4, 8, 16] for name in "abcd"}
    best = [{"a": 2, "b": 16, "c": 1, "d": 4}, {"a": 8, "b": 1, "c": 4, "d": 4}]

    def times(knobs):
        return [1 + sum(abs(math.log2(knobs[n] / it[n])) for n in knobs) / 10 for it in best]

    search, tried = Search(choices, regimes=2), []
    batch = [(start := dict.fromkeys(choices, 4)), *search.neighbours(start)]
    for _ in range(5):
        for knobs in batch:
            search.learn(knobs, times(knobs))
        tried += batch
        batch = search.propose(12)
    assert len({json.dumps(knobs) for knobs in tried}) == len(tried) == 65  # of 625
    assert all(min(times(knobs)[regime] for knobs in tried) <= 1.1 for regime in range(2))
    # A random candidate takes about 1.6.
    assert sum(min(times(knobs)) for knobs in tried[-24:]) / 24 < 1.3


def test_the_search_ends_when_its_space_runs_out():
    search = Search({"a": [1, 2], "b": [1, 2, 3]}, regimes=3)
    search.learn({"a": 1, "b": 1}, [])
    assert len(search.propose(12)) == 5
    assert search.propose(12) == []


def test_decode_and_prefill_get_their_own_winners(three_candidates, tmp_path):
    def cost(knob, tokens, *_):
        wins = tokens <= 16 if knob == SMALL else tokens >= 4096
        return 0.8 if wins else 1.3

    record = Imagined(cost).tune(tmp_path)
    assert knobs_by_size(record) == [SMALL] * 3 + [HAND] * 7 + [LARGE] * 3
    assert record["trials"] == 3
    assert all(row["tuned_us"] <= row["hand_us"] for row in record["sizes"])


@pytest.mark.parametrize(
    "cost",
    [
        lambda knob, tokens, kernel, rounds: 0.5 if rounds < 9 else 1.0,
        lambda knob, tokens, kernel, rounds: 0.995,
        lambda knob, tokens, kernel, rounds: 0.5 if tokens in (1, 32, 256, 2048) else 1.05,
        lambda knob, tokens, kernel, rounds: (
            0.5 if len(kernel.regimes) == 1 and tokens < 17 else 1.1
        ),
    ],
    ids=[
        "lucky trial",
        "within noise",
        "slower at the next size",
        "slower in the shipped kernel",
    ],
)
def test_a_doubtful_winner_is_not_kept(three_candidates, tmp_path, cost):
    assert Imagined(cost).tune(tmp_path)["regimes"] is None


@given(st.lists(st.lists(st.floats(0.8, 1.2), min_size=6, max_size=6), max_size=5))
def test_a_winner_holds_its_own_at_the_measured_sizes_on_both_sides(ratios):
    works, rows = [10, 20, 40, 80, 160, 320], [*ratios, [1.0] * 6]  # the last is the hand's
    winners = Winners(ratios, len(works))
    starts = winners.starts(works)
    assert [serving(starts, work) for work in works] == [*map(winners.at, range(6))]
    for size, work in enumerate(works[:-1]):
        ends = [row[size : size + 2] for row in rows]
        chosen = ends[serving(starts, work + 5)]
        assert max(chosen) <= 1.01
        assert sum(chosen) / 2 <= min(sum(it) / 2 for it in ends if max(it) <= 1.01) + 0.0101


def test_a_winner_loses_only_the_sizes_around_one_where_the_finished_kernel_is_slower():
    winners = Winners([[0.9] * 5], 5)
    assert not winners.confirm([0.9, 0.9, 1.05, 0.9, 0.9])
    assert winners.starts([10, 20, 40, 80, 160]) == {0: 0, 21: -1, 80: 0}
    assert winners.confirm([0.9, 0.9, 1.05, 0.9, 0.9])


def test_an_interrupted_run_keeps_its_trials_and_resumes(three_candidates, tmp_path):
    def cost(knob, *_):
        if knob == LARGE:
            raise KeyboardInterrupt
        return 0.9

    path = logs.trials_path(tmp_path, "llvm", ARCH)
    with pytest.raises(KeyboardInterrupt):
        Imagined(cost).tune(tmp_path, trials=3)
    kept = logs.read(path)
    assert [trial["knobs"]["thread_bytes"] for trial in kept] == [HAND, SMALL]
    with path.open("ab") as file:
        file.write(b'{"call":"cut sh')

    with pytest.warns(RuntimeWarning, match="line 3 .* is damaged"):
        record = Imagined(lambda knob, *_: 0.9 if knob == SMALL else 0.7).tune(tmp_path, trials=3)
        trials = logs.read(path)
    assert trials[:2] == kept and len(trials) == 3
    assert set(knobs_by_size(record)) == {LARGE}


def subject_of(call):
    return bench.Subject(call, plan_of(call, (1, 1), "llvm").spec, "llvm", ARCH)


def with_argument(kernel, name, value):
    (regime, *_), (launch, *_) = kernel.regimes, kernel.regimes[0].launches
    assert name in [old for _, old in launch.arguments]
    arguments = [(kind, value if old == name else old) for kind, old in launch.arguments]
    launches = [dataclasses.replace(launch, arguments=arguments)]
    return Kernel(kernel.code, [dataclasses.replace(regime, launches=launches)])


@pytest.mark.parametrize("call", [CALL, *tuned_calls(DEBERTA, None)], ids=str)
def test_the_check_refuses_a_kernel_that_leaves_work_undone(call):
    subject = subject_of(call)
    kernel = cached_kernel(*subject[1:])
    bench.check(subject, kernel)
    with pytest.raises(RuntimeError, match="differs from the reference"):
        bench.check(subject, with_argument(kernel, "tokens" if call is CALL else "length", 1))
    bench.check(subject, kernel)


def test_the_check_refuses_a_kernel_that_is_right_only_out_of_place():
    subject = subject_of(CALL)
    kernel = cached_kernel(*subject[1:])
    twice = dataclasses.replace(kernel.regimes[0], launches=kernel.regimes[0].launches * 2)
    with pytest.raises(RuntimeError, match="differs from the reference"):
        bench.check(subject, Kernel(kernel.code, [twice]))


def test_the_check_refuses_a_kernel_that_writes_past_its_results():
    call = dataclasses.replace(CALL, layout="thd", positions="offset", inplace=True)
    subject = subject_of(call)
    kernel = with_argument(
        cached_kernel(*subject[1:]), "tokens", ["Add", "tokens", ["Div", "tokens", 60]]
    )
    with pytest.raises(RuntimeError, match="writes outside"):
        bench.check(subject, kernel)


def test_a_crashing_candidate_costs_only_itself(tmp_path):
    task, device = Task(CALL, "llvm", ARCH, "real", tmp_path), LocalDevice()
    hand = cached_kernel(*task.request(None))
    kernels = [with_argument(hand, "q_stride1", 1 << 44), WorkerError("no code"), hand]
    try:
        task.start(device, hand)
        task.measure(device, [{"n": n} for n in range(3)], kernels)
    finally:
        device.close()
    crashed, unbuilt, sound = task.trials
    assert "crashed" in crashed.error and unbuilt.error == "no code"
    assert sound.error is None and min(sound.ratios) > 0


def test_an_ffi_that_would_crash_the_search_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("tvm_ffi.__version__", "0.1.16")
    with pytest.raises(RuntimeError, match=r"tune under Python 3\.14"):
        tvm_rope.tune("llvm", CONFIG, log_dir=tmp_path / "logs")
    assert not list(tmp_path.iterdir())


def test_a_run_over_rpc_leaves_logs_that_build_uses(tmp_path, capsys):
    from tvm.rpc import connect_tracker
    from tvm.rpc.tracker import Tracker

    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tracker = Tracker("127.0.0.1", silent=True)
    address = f"127.0.0.1:{tracker.port}/test"
    command = ["tune", "--target", "llvm", "--config", str(tmp_path), "--rpc", address]
    command += ["--trials", "3", "--jobs", "1", "--log-dir", str(tmp_path / "logs")]
    try:
        assert cli.main(command) == 1
        assert "tvm-rope serve" in capsys.readouterr().err
        server = remote.start_server(address)
        try:
            while not connect_tracker("127.0.0.1", tracker.port).summary()["server_info"]:
                assert server.proc.is_alive()
                time.sleep(0.1)
            assert cli.main(command) == 0
        finally:
            server.terminate()
    finally:
        tracker.terminate()
    shown = capsys.readouterr()
    assert "9/9" in shown.err and "16,384 tokens" in shown.out and "TVM_ROPE_LOGS" in shown.out

    records = logs.read(logs.winners_path(tmp_path / "logs", "llvm", ARCH))
    assert [(it["trials"], it["failed"]) for it in records] == [(3, 0)] * 3
    (record,) = (it for it in records if it["call"] == str(CALL))
    ops, angles = tvm_rope.build("llvm", log_dir=tmp_path / "logs"), tvm_rope.Frequencies(16)
    q, ids = torch.randn(2, 5, 2, 16).transpose(1, 2), torch.arange(5)
    rotated, _ = ops.rope(q, torch.randn(2, 1, 5, 16), angles, ids, layout="bhsd")
    reference.assert_rounded(rotated, exact_rope(q, angles, ids, layout="bhsd"), 4)
    assert ops.schedules()[0].source == ("user" if record["regimes"] else "hand")


@pytest.mark.gpu
def test_a_run_on_the_gpu_keeps_only_what_is_faster(tmp_path):
    config = Path(logs.SHIPPED, "configs", "deberta-v3-base.json")
    (record,) = tvm_rope.tune("cuda", config, trials=4, log_dir=tmp_path, jobs=2, quiet=True)
    assert (record["trials"], record["failed"]) == (4, 0)
    assert logs.read(next(tmp_path.glob("cuda-sm_??.jsonl")))[0]["sizes"] == record["sizes"]


def test_every_target_can_check_and_time_a_kernel(backend):
    arch, _ = bench.describe(backend.target, None)
    plan = plan_of(CALL, (1, 4), backend.target)
    subject = bench.Subject(CALL, plan.spec, backend.target, arch)
    kernel = cached_kernel(*subject[1:])
    bench.check(subject, kernel)
    ((microseconds,),) = bench.time(subject, [bench.Heat((1, 4), plan.work, [kernel])], rounds=1)
    assert microseconds > 0
