"""A bundle: a folder of compiled kernels for one target and architecture, with a manifest.

`FORMAT` covers all that a stored kernel relies on: the manifest, `Kernel.to_bytes`, the block of
`spec.entry`, the names of specs, and the scalars and arrays that the planners pass.
"""

import hashlib
import json
import os
import platform
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..spec import Spec
from ..spec.kernel import Kernel
from .launcher import TARGETS, launcher_for
from .spec_json import decode, encode, spell
from .tuned import Schedule, note_use

FORMAT = 1
MANIFEST = "manifest.json"
_MOST_DIFFERENCES = 4


class Stored(NamedTuple):
    kernel: Kernel
    source: str


class Bundle:
    """A source of kernels for an executor. It reads and verifies them all at once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path is a {type(path).__name__}; expected the path of a bundle")
        self.folder = Path(path).expanduser().absolute()
        self.origin = f"bundle:{self.folder}"
        self.used: list[Schedule] = []
        manifest = self._manifest()
        try:
            self.target, self.arch, self.machine = (
                str(manifest[field]) for field in ("target", "arch", "machine")
            )
            if self.target not in TARGETS:
                raise ValueError(f"its target is {self.target!r}")
            self.kernels = {
                spell(entry["spec"]): Stored(self._read(entry["file"]), entry["schedule"])
                for entry in manifest["kernels"]
            }
        except (KeyError, TypeError, ValueError, OSError) as error:
            raise self._damaged(error) from None

    def __call__(self, spec: Spec, target: str, arch: str) -> Kernel:
        if target != self.target:
            raise self._wrong_hardware(target, arch)
        name = kernel_name(spec, arch.partition(":")[2])
        if name not in self.kernels:
            command = _command(target, self.arch, "--out", str(self.folder), "--kernel", name)
            raise ValueError(
                f"the bundle {self.folder} has no {spec.operator} kernel for this call"
                f"{self._nearest(json.loads(name))}. Add it with: {command}"
            )
        kernel, source = self.kernels[name]
        note_use(self.used, spec, source, kernel)
        return kernel

    def runnable(self) -> "Bundle":
        """Itself, if this machine's first device can run it."""
        launcher = launcher_for(self.target)
        device = (launcher.device_types[0], 0)
        try:
            launcher.arch(device, self.arch)
            if self.machine == platform.machine():
                return self
        except ValueError:
            pass
        raise self._wrong_hardware(self.target, launcher.arch(device))

    def _manifest(self) -> dict[str, Any]:
        try:
            manifest = dict(json.loads((self.folder / MANIFEST).read_bytes()))
            is_later = manifest["format"] > FORMAT
        except OSError as error:
            raise ValueError(
                f"path is {str(self.folder)!r}, whose {MANIFEST} cannot be read "
                f"({error.strerror}); expected a folder that `tvm-rope export` wrote"
            ) from None
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise self._damaged(error) from None
        if is_later:
            raise ValueError(
                f"the bundle {self.folder} has format {manifest['format']}, and this release reads "
                f"up to {FORMAT}: upgrade tvm_rope, or export again with this release"
            )
        return manifest

    def _read(self, name: str) -> Kernel:
        stored = (self.folder / Path(name).name).read_bytes()
        if name != _file_name(stored):
            raise ValueError(f"{name} does not match its checksum")
        return Kernel.from_bytes(stored)

    def _damaged(self, error: Exception) -> ValueError:
        reason = f"{MANIFEST} lacks {error}" if isinstance(error, KeyError) else error
        return ValueError(
            f"the bundle {self.folder} is damaged ({reason}): export it again into a new folder"
        )

    def _wrong_hardware(self, target: str, arch: str) -> RuntimeError:
        host = platform.machine()
        where = "" if host == self.machine else f", on a host that is {host} and not {self.machine}"
        command = _command(target, arch, "--config", "CONFIG", "--out", "NEW_FOLDER")
        return RuntimeError(
            f"the bundle {self.folder} is for {self.target} {self.arch}, but the device is "
            f"{target} {arch}. Export another{where} with: {command}"
        )

    def _nearest(self, wanted: Mapping[str, Any]) -> str:
        """How the most similar kernel differs, which shows an accident such as a wrong dtype."""
        ours = dict(_leaves(wanted))

        def differences(name: str) -> list[str]:
            theirs = dict(_leaves(json.loads(name)))
            return [
                f"{field} is {ours.get(field, 'unset')}, not {theirs.get(field, 'unset')}"
                for field in ours | theirs
                if ours.get(field) != theirs.get(field)
            ]

        alike = [name for name in self.kernels if json.loads(name)["operator"] == ours["operator"]]
        if not alike:
            return ""
        found = min(map(differences, alike), key=len)
        more = ["..."] if len(found) > _MOST_DIFFERENCES else []
        return f" (against the nearest, {'; '.join(found[:_MOST_DIFFERENCES] + more)})"


def kernel_name(spec: Spec, variant: str) -> str:
    """`variant` is what a launcher appends to the architecture, as vulkan does for large arrays."""
    return spell(encode(spec) | ({"variant": variant} if variant else {}))


def parse_kernel_name(name: str) -> tuple[Spec, str]:
    try:
        fields = dict(json.loads(name))
        variant = str(fields.pop("variant", ""))
        return decode(fields), variant
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError(
            f"kernel is {name!r}; expected the JSON that a bundle's error message gives"
        ) from None


def existing(folder: Path, target: str, arch: str) -> dict[str, Stored]:
    """The kernels that an export into `folder` adds to."""
    if not (folder / MANIFEST).exists():
        return {}
    bundle = Bundle(folder)
    if (bundle.target, bundle.arch, bundle.machine) != (target, arch, platform.machine()):
        raise ValueError(
            f"out is {str(folder)!r}, a bundle for {bundle.target} {bundle.arch} on "
            f"{bundle.machine}; expected another folder for {target} {arch}"
        )
    return bundle.kernels


def write(folder: Path, target: str, arch: str, added: Mapping[str, Stored]) -> None:
    """The manifest changes last and in one step: an interrupted export leaves the old bundle."""
    before = existing(folder, target, arch)
    entries = []
    for name, (kernel, source) in {**before, **added}.items():
        stored = kernel.to_bytes()
        entries.append({"file": _file_name(stored), "schedule": source, "spec": json.loads(name)})
        if before.get(name) != (kernel, source):
            _write_whole(folder / _file_name(stored), stored)
    header = {"format": FORMAT, "target": target, "arch": arch, "machine": platform.machine()}
    _write_whole(folder / MANIFEST, json.dumps({**header, "kernels": entries}, indent=1).encode())
    replaced = {_file_name(it.kernel.to_bytes()) for it in before.values()}
    for name in replaced - {entry["file"] for entry in entries}:
        (folder / name).unlink()


def _write_whole(path: Path, contents: bytes) -> None:
    draft = path.with_suffix(".part")
    draft.write_bytes(contents)
    draft.replace(path)


def _file_name(stored: bytes) -> str:
    return f"{hashlib.sha256(stored).hexdigest()[:24]}.kernel"


def _command(target: str, arch: str, *rest: str) -> str:
    return shlex.join(["tvm-rope", "export", "--target", target, "--arch", arch, *rest])


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for field, inner in value.items():
            yield from _leaves(inner, f"{path}.{field}" if path else field)
    elif isinstance(value, list) and value and isinstance(value[0], Mapping):
        for index, inner in enumerate(value):
            yield from _leaves(inner, f"{path}[{index}]")
    else:
        yield path, value
