"""What limits this machine, from files and NVML. It opens no GPU context and changes nothing."""

import errno
import importlib.metadata
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ntransformer.devices.cpu.device import supported_isas
from ntransformer.devices.cuda import presence
from ntransformer.errors import DeviceError, InputError
from ntransformer.storage import available
from ntransformer.storage.memory import HostBuffer
from ntransformer.storage.nvme.address import ADDRESS
from ntransformer.storage.nvme.pci import Host, PciDevice, PciLink, text
from ntransformer.storage.nvme.survey import survey

THIS_MACHINE = Host()
GIB = 1 << 30
OLDEST_CAPABILITY = (8, 0)
GIGATRANSFERS = (2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0)
SLOW_FILE_SYSTEMS = ("nfs", "cifs", "smb", "9p", "drvfs", "fuse", "ecryptfs")


@dataclass(frozen=True, slots=True)
class Finding:
    topic: str
    fact: str
    advice: tuple[str, ...] = ()
    """Empty if this is not what holds the machine back."""


def examine(place: str, host: Host = THIS_MACHINE) -> list[Finding]:
    """`place` is where the models lie."""
    try:
        path = Path(place).expanduser().resolve(strict=True)
    except (OSError, RuntimeError, ValueError):
        raise InputError(
            f"{place!r:.80} was not found. Give -m a model's file or folder."
        ) from None
    gpus = _gpus()
    return [*gpus, _cpu(host), _ram(host), _disk(host, path), _cufile(host, gpus), *_raw(host)]


def _when(*cases: tuple[object, str]) -> tuple[str, ...]:
    return tuple(advice for holds, advice in cases if holds)


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _gpus() -> list[Finding]:
    try:
        presence.check_driver()
    except presence.NoGpuError:
        return [Finding("Driver", "No NVIDIA GPU was found, so models run on the CPU.")]
    except DeviceError as error:
        return [Finding("Driver", "NVIDIA's driver is missing.", (str(error),))]
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return list(_ask_nvml(pynvml))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return [Finding("Driver", f"NVML failed: {error}.", ("See whether nvidia-smi works.",))]


def _ask_nvml(nvml: Any) -> Iterator[Finding]:
    cuda = nvml.nvmlSystemGetCudaDriverVersion() // 1000
    wheels = int((_version("cuda-bindings") or "0").partition(".")[0])
    yield Finding(
        "Driver",
        f"{nvml.nvmlSystemGetDriverVersion()}, for CUDA {cuda}; the wheels are for CUDA {wheels}",
        _when((cuda < wheels, "Update the driver, or install the CUDA 12 wheels: make CUDA=12.")),
    )
    for index in range(nvml.nvmlDeviceGetCount()):
        card = nvml.nvmlDeviceGetHandleByIndex(index)
        memory = nvml.nvmlDeviceGetMemoryInfo(card)
        capability = tuple(nvml.nvmlDeviceGetCudaComputeCapability(card))
        yield Finding(
            "GPU",
            f"{nvml.nvmlDeviceGetName(card)}, sm_{capability[0]}{capability[1]}, "
            f"{memory.free / GIB:.1f} of {memory.total / GIB:.1f} GiB free",
            _when(
                (capability < OLDEST_CAPABILITY, "Too old: an RTX 30 series or newer is needed."),
                (
                    memory.total - memory.free > max(GIB, memory.total / 10),
                    "Other programs hold VRAM. Whatever they free need not be streamed.",
                ),
            ),
        )
        yield _link(nvml, card)


def _link(nvml: Any, card: object) -> Finding:
    try:
        # The most that card and slot allow together: an idle link drops to a low generation.
        generation = nvml.nvmlDeviceGetMaxPcieLinkGeneration(card)
        lanes = nvml.nvmlDeviceGetCurrPcieLinkWidth(card)
        most_lanes = nvml.nvmlDeviceGetMaxPcieLinkWidth(card)
    except nvml.NVMLError:
        return Finding("Link", "The driver does not tell. 'ntransformer plan' measures it.")
    link = PciLink(GIGATRANSFERS[min(generation, len(GIGATRANSFERS)) - 1], lanes)
    return Finding(
        "Link",
        f"{link}, at most {link.rate / 1e9:.1f} GB/s",
        _when(
            (lanes < most_lanes, f"The card has {most_lanes} lanes. Move it to a wider slot."),
            (generation < 4, "PCIe 4 would stream twice as fast: see the slot's firmware setting."),
        ),
    )


def _cpu(host: Host) -> Finding:
    cores, kernels = available.usable_cores(host.root), supported_isas()
    return Finding("CPU", f"{cores} usable cores; kernels for {', '.join(kernels)}")


def _ram(host: Host) -> Finding:
    free, total = available.free_ram(host.root), available.total_ram(host.root)
    installed = available.installed_ram(host.root)
    huge_pages = text(host.root / "sys/kernel/mm/transparent_hugepage/enabled")
    in_wsl = "microsoft" in text(host.root / "proc/sys/kernel/osrelease").lower()
    return Finding(
        "RAM",
        f"{free / GIB:.1f} of {total / GIB:.1f} GiB free",
        _when(
            (
                total < installed,
                f"A cgroup holds back some of {installed / GIB:.1f} GiB. Raise it.",
            ),
            (free < total / 2, "Other programs hold most of it, which sends weights to the disk."),
            ("[never]" in huge_pages, "Set transparent huge pages to madvise, to load faster."),
            (in_wsl, "WSL2 gets half the RAM unless .wslconfig says more, and pins little of it."),
        ),
    )


def _disk(host: Host, path: Path) -> Finding:
    rows = (line.split() for line in text(host.root / "proc/self/mountinfo").splitlines())
    mounts = [row for row in rows if path.is_relative_to(row[4].replace("\\040", " "))]
    if not mounts:
        return Finding("Disk", f"Nothing is known of the disk that holds {path}.")
    # Of two mounts at one place, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda row: len(row[4]))
    kind, source = mount[-3], mount[-2]
    block = host.root / "sys/class/block" / (host.root / source.lstrip("/")).resolve().name
    encrypted = text(block / "dm/uuid").startswith("CRYPT")
    while lower := sorted(block.glob("slaves/*")):
        block = lower[0]
        encrypted |= text(block / "dm/uuid").startswith("CRYPT")
    block = block.resolve().parent if (block / "partition").exists() else block.resolve()
    addresses = [part for part in block.parts if ADDRESS.fullmatch(part)]
    is_nvme = block.name.startswith("nvme")
    link = PciDevice(host, addresses[-1]).link() if is_nvme and addresses else None
    is_sata = block.name.startswith("sd")
    spins = is_sata and text(block / "queue/rotational") == "1"
    fact = f"{path} is on {kind}, {source}"
    return Finding(
        "Disk",
        fact + (f", {link}, at most {link.rate / 1e9:.1f} GB/s" if link else ""),
        _when(
            (spins, "A spinning disk streams far too slowly. Keep models on NVMe."),
            (is_sata and not spins, "SATA and USB are several times slower than NVMe."),
            (link and link.lanes < 4, "The drive has fewer than 4 lanes. Try another M.2 slot."),
            (encrypted, "Decryption takes CPU time from every streamed byte."),
            (kind.startswith(SLOW_FILE_SYSTEMS), "Copy models to a local ext4 or XFS drive."),
            (_refuses_direct(path), "O_DIRECT fails here, so streaming costs an extra copy."),
        ),
    )


def _refuses_direct(path: Path) -> bool:
    if not path.is_file() or not hasattr(os, "O_DIRECT"):
        return False
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            os.preadv(descriptor, [HostBuffer(4096).array.data], 0)
        finally:
            os.close(descriptor)
    except OSError as error:
        return error.errno in (errno.EINVAL, errno.ENOTSUP)
    return False


def _cufile(host: Host, gpus: list[Finding]) -> Finding:
    cards = [finding.fact for finding in gpus if finding.topic == "GPU"]
    if not cards:
        return Finding("cufile", "Not usable: it needs a GPU.")
    if all("GeForce" in card for card in cards):
        return Finding("cufile", "Not usable: on a GeForce card it only copies through the host.")
    version = _version("nvidia-cufile") or _version("nvidia-cufile-cu12")
    module = (host.root / "proc/driver/nvidia-fs").exists()
    return Finding(
        "cufile",
        f"nvidia-cufile {version or 'is not installed'}; nvidia-fs is {'' if module else 'not '}"
        "loaded. 'ntransformer bench --readers' tries it.",
    )


def _raw(host: Host) -> Iterator[Finding]:
    for path, obstacles in survey(host).obstacles.items():
        yield Finding(path, " ".join(obstacles) or "No obstacle found.")
