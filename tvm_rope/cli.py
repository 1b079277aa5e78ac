"""The `tvm-rope` command. Each subcommand imports what it needs, so that help needs no TVM."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import tvm_rope

_TARGETS = "cuda, rocm, vulkan or llvm"
_TRACKER = "HOST:PORT[/KEY]"
_INTERRUPTED = 130
_TUNING_EXTRA = ("cloudpickle", "psutil", "torch", "tornado", "xgboost")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    name, run = options.pop("command"), options.pop("run")
    problem, status = "", 1
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            return int(run(**options) or 0)
    except KeyboardInterrupt:
        problem, status = "interrupted", _INTERRUPTED
        problem += "; the same command resumes from the trials so far" * (name == "tune")
    except ModuleNotFoundError as error:
        if error.name not in _TUNING_EXTRA:
            raise
        problem = f"{error.name} is missing: install tvm_rope's tuning extra"
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        problem = " ".join(str(error).splitlines())
    print(f"tvm-rope {name}: {problem}", file=sys.stderr)
    return status


def _demo() -> Any:
    return import_module("tvm_rope.demo").run()


def _info() -> None:
    print(import_module("tvm_rope.info").report())


def _tune(**options: Any) -> None:
    tvm_rope.tune(**options)


def _export(**options: Any) -> None:
    count = tvm_rope.export(**options)
    print(f"wrote {count} kernel{'s' * (count != 1)} to {options['out']}")


def _serve(rpc: str) -> None:
    import_module("tvm_rope.tuning.remote").serve(rpc)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tvm-rope", description=tvm_rope.__doc__)
    parser.add_argument("--version", action="version", version=tvm_rope.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Any, summary: str) -> Any:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    def model_options(option: Any, is_required: bool) -> None:
        several: dict[str, Any] = {"nargs": "+", "action": "extend"}
        option("--target", required=True, help=_TARGETS)
        option("--config", required=is_required, help="config.json, or its folder", **several)
        option("--dtype", help="of the data; default: the config's, else float32", **several)
        option("--log-dir", metavar="DIR", help="default: TVM_ROPE_LOGS, else your data folder")
        option("--quiet", action="store_true", help="show no progress")

    command("demo", _demo, "check and time the operators on this machine")
    command("info", _info, "show the targets, versions and folders in use")

    option = command("tune", _tune, "search for faster schedules for a model")
    model_options(option, is_required=True)
    option("--trials", type=int, default=64, metavar="N", help="per kernel; default: %(default)s")
    option("--jobs", type=int, metavar="N", help="compiling processes; default: the cores, up to 8")
    option("--rpc", metavar=_TRACKER, help="measure on a machine that this TVM RPC tracker lends")

    option = command("export", _export, "compile a model's kernels into a bundle for tvm_rope.load")
    model_options(option, is_required=False)
    option("--out", required=True, metavar="DIR", help="a new bundle, or one to add to")
    option("--arch", help="such as sm_90, gfx942 or x86-64-v3; default: this machine's")
    missing = "one more kernel, as the error for a missing one spells it"
    option("--kernel", dest="kernels", action="append", default=[], metavar="JSON", help=missing)

    option = command("serve", _serve, "lend this machine to `tune --rpc`")
    option("--rpc", required=True, metavar=_TRACKER, help="the TVM RPC tracker to report to")
    return parser
