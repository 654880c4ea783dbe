"""Where this process runs, in WSL2 or a container, and on what mount a file lies."""

import re
from pathlib import Path
from typing import NamedTuple

from ntransformer.storage.nvme.pci import text

ROOT = Path("/")
"""Tests give a tree of their own."""

_SHARED_BY_A_HOST = (
    "9p",
    "drvfs",
    "virtiofs",
    "fakeowner",
    "fuse.grpcfuse",
    "fuse.osxfs",
    "vboxsf",
)
_ON_THE_NETWORK = ("nfs", "cifs", "smb", "ceph", "fuse.sshfs")
_THROUGH_A_PROGRAM = ("fuse", "ecryptfs")


class Mount(NamedTuple):
    place: str
    kind: str
    source: str


def is_wsl(root: Path) -> bool:
    """Docker Desktop on Windows runs its containers there too. A kernel built by hand has another
    name, but the same device for the GPU."""
    release = text(root / "proc/sys/kernel/osrelease")
    return "microsoft" in release.lower() or (root / "dev/dxg").exists()


def is_container(root: Path) -> bool:
    return any((root / mark).exists() for mark in (".dockerenv", "run/.containerenv"))


def mount_of(path: Path, root: Path) -> Mount | None:
    """`path` is resolved."""
    mounts = []
    for line in text(root / "proc/self/mountinfo").splitlines():
        # WSL's options hold a Windows path with its spaces as they are, so count from the dash.
        before, _, after = line.partition(" - ")
        fields = [*before.split()[4:5], *after.split(" ")[:2]]
        if len(fields) == len(Mount._fields):
            mounts.append(Mount(*map(_unescaped, fields)))
    holding = [mount for mount in mounts if path.is_relative_to(mount.place)]
    # Of two mounts at one place, the later hides the earlier.
    return max(reversed(holding), key=lambda mount: len(mount.place), default=None)


def slow_mount_advice(path: Path, root: Path) -> str | None:
    """If the file system itself slows reads from that path: why, and what to do."""
    if (mount := mount_of(path, root)) is None:
        return None
    name = f"{mount.place} ({mount.kind})"
    if mount.kind.startswith(_SHARED_BY_A_HOST):
        if is_container(root):
            return (
                f"{name} is shared by the container's host, which is slow. Copy models into a "
                "Docker volume, and mount that."
            )
        if is_wsl(root):
            return (
                f"{name} is a Windows drive, which is slow from WSL2. Copy models into Linux's "
                "own files, such as ~/models."
            )
        return f"{name} is shared by this machine's host, which is slow. Copy models to its disk."
    if mount.kind.startswith(_ON_THE_NETWORK):
        return f"{name} is read over the network. Copy models to a local ext4 or XFS drive."
    if mount.kind.startswith(_THROUGH_A_PROGRAM):
        return f"{name} is a slow kind of file system. Copy models to a local ext4 or XFS drive."
    return None


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
