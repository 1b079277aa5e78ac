"""Measures on another machine, which a TVM RPC tracker lends. It carries `LocalDevice.run`."""

import functools
import json
import multiprocessing
import os
import pickle
import re
import socket
import threading
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import rpc

from .workers import LocalDevice, WorkerError

_FUNCTION = "tvm_rope.measure"
_DEFAULT_KEY = "tvm_rope"
_CONNECT_SECONDS = 5


class RemoteDevice:
    def __init__(self, address: str) -> None:
        host, port, key = _parse(address)
        _reach(host, port)
        try:
            tracker = rpc.connect_tracker(host, port)
            servers = [server["key"] for server in tracker.summary()["server_info"]]
        except (OSError, RuntimeError) as error:
            raise RuntimeError(
                f"{host}:{port} does not answer as an RPC tracker: {error}"
            ) from None
        advice = f"run `tvm-rope serve --rpc {address}` on the machine to measure"
        if f"server:{key}" not in servers:
            raise RuntimeError(f"the tracker has no server with the key {key!r}: {advice}")
        self._session = tracker.request(key)
        try:
            self._measure = self._session.get_function(_FUNCTION)
        except AttributeError:
            raise RuntimeError(f"the server {key!r} is a plain TVM server: {advice}") from None

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            value, error = json.loads(self._measure(pickle.dumps((function, arguments))))
        except RuntimeError:
            raise ConnectionError("the RPC server has gone; tune again to resume") from None
        if error:
            raise WorkerError(error)
        return value

    def close(self) -> None:
        self._measure = self._session = None


def start_server(address: str) -> rpc.Server:
    """Offers this machine to the tracker, listening only on the interface that leads there."""
    host, port, key = _parse(address)
    return rpc.Server(
        _reach(host, port),
        key=key,
        tracker_addr=(host, port),
        server_init_callback=_offer,
        silent=True,
    )


def serve(address: str) -> None:
    """Serves until it is interrupted."""
    while True:
        server = start_server(address)
        print(f"serving on {server.host}:{server.port} for {address}", flush=True)
        try:
            server.proc.join()
        finally:
            server.terminate()


def _offer() -> None:
    # TVM's listening thread dies when a client vanishes in mid-call; `serve` then starts anew.
    threading.excepthook = lambda _: os._exit(1)
    multiprocessing.set_start_method("fork", force=True)  # so that sessions inherit `measure`
    device = functools.cache(LocalDevice)  # one per session, since each is a process

    def measure(request: bytes) -> str:
        function, arguments = pickle.loads(request)
        try:
            return json.dumps([device().run(function, *arguments), None])
        except WorkerError as error:
            return json.dumps([None, str(error)])

    tvm_ffi.register_global_func(_FUNCTION, measure)


def _parse(address: str) -> tuple[str, int, str]:
    named = re.fullmatch(r"([^/\s]+):(\d+)(?:/([\w.-]+))?", str(address))
    if not named or not 0 < int(named[2]) < 1 << 16:
        raise ValueError(f"rpc is {address!r}; expected a tracker as HOST:PORT or HOST:PORT/KEY")
    return named[1].strip("[]"), int(named[2]), named[3] or _DEFAULT_KEY


def _reach(host: str, port: int) -> str:
    """This machine's address as the tracker sees it. TVM itself would retry for a minute."""
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        raise RuntimeError(
            f"no RPC tracker answers at {host}:{port} ({error.strerror or error}); "
            "start one with `python -m tvm.exec.rpc_tracker`"
        ) from None
