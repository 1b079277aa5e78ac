"""The command line: quick help, and one line for each mistake."""

import json
import socket
import subprocess
import sys

import pytest

from tvm_rope import cli

CONFIG = {"num_attention_heads": 2, "head_dim": 16}


def test_help_does_not_import_the_compiler():
    program = "from tvm_rope.cli import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", program, "tune", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--trials" in run.stdout
    assert not {"tvm", "xgboost"} & set(run.stderr.split())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("tune --target tpu --config config.json", "target is 'tpu'"),
        ("tune --target llvm --config absent.json", "cannot read absent.json"),
        ("tune --target llvm --config text", "is not a JSON config"),
        ("tune --target llvm --config config.json --trials 0", "trials must be"),
        ("tune --target llvm --config config.json --jobs -1", "jobs must be"),
        ("tune --target llvm --config config.json --dtype int4", "dtype is 'int4'"),
        ("tune --target llvm --config config.json --rpc 9190", "expected a tracker as HOST:PORT"),
        ("tune --target llvm --config config.json --log-dir text/logs", "can be written"),
        ("export --target llvm --out bundle", "nothing to export"),
        ("export --target llvm --config config.json --out text", "can be written"),
        ("export --target llvm --kernel {} --out bundle", "kernel is '{}'"),
        ("export --target llvm --arch sm_90 --config config.json --out bundle", "arch is 'sm_90'"),
        (
            "export --target cuda --arch hopper --config config.json --out bundle",
            "arch is 'hopper'",
        ),
        ("export --target rocm --arch sm_90 --config config.json --out bundle", "arch is 'sm_90'"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(
    command, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "text").write_text("text")
    assert cli.main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"tvm-rope {command.split()[0]}: ") and message in line
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "text"}


@pytest.mark.parametrize("command", ["", "tune --target llvm", "polish", "info --trials 3"])
def test_wrong_usage_gets_one_line(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(command.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert "--help" in line


def test_an_absent_tracker_is_reported_at_once(capsys):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert cli.main(["serve", "--rpc", f"127.0.0.1:{silent.getsockname()[1]}"]) == 1
    assert "no RPC tracker answers" in capsys.readouterr().err
