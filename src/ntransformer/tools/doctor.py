"""What limits this machine, from files and NVML. It opens no GPU context and changes nothing."""

import errno
import importlib.metadata
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ntransformer.devices.cpu.device import supported_isas
from ntransformer.devices.cuda import presence
from ntransformer.errors import DeviceError, InputError
from ntransformer.hardware import pin_limit, system
from ntransformer.storage import available
from ntransformer.storage.memory import HostBuffer
from ntransformer.storage.nvme.address import ADDRESS
from ntransformer.storage.nvme.pci import Host, PciDevice, PciLink, text
from ntransformer.storage.nvme.survey import survey
from ntransformer.stored import cache_folder

THIS_MACHINE = Host()
GIB = 1 << 30
OLDEST_CAPABILITY = (8, 0)
GIGATRANSFERS = (2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0)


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
    gpus = _gpus(host)
    return [
        *_system(host),
        *gpus,
        _cpu(host),
        _ram(host),
        *_pinning(host, gpus),
        _disk(host, path),
        _cufile(host, gpus),
        *_raw(host),
    ]


def _when(*cases: tuple[object, str]) -> tuple[str, ...]:
    return tuple(advice for holds, advice in cases if holds)


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _system(host: Host) -> Iterator[Finding]:
    in_wsl, in_container = system.is_wsl(host.root), system.is_container(host.root)
    if in_container:
        cache = cache_folder().resolve()
        mount = system.mount_of(cache, host.root)
        is_lost = mount is not None and mount.place == "/"
        advice = f"Downloads and kernels in {cache} go with the container. Mount a volume there."
        yield Finding("System", "A container" + ", on WSL2" * in_wsl, _when((is_lost, advice)))
    elif in_wsl:
        yield Finding("System", "WSL2")


def _gpus(host: Host) -> list[Finding]:
    try:
        presence.check_driver()
    except presence.NoGpuError:
        # WSL2 shows a card to Linux as a device of Microsoft's, so none is seen without the driver.
        in_wsl, in_container = system.is_wsl(host.root), system.is_container(host.root)
        advice = _when(
            (in_wsl, "If the PC has one, install NVIDIA's driver in Windows, and none in Linux."),
            (in_container, "If the host has one, start the container with --gpus all."),
        )
        return [Finding("Driver", "No NVIDIA GPU was found, so models run on the CPU.", advice)]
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
    fast, slow = available.cores_by_kind(host.root)
    kinds = f" (of {fast} performance and {slow} efficiency cores)" if fast and slow else ""
    is_held_back = max(1, available.cpu_quota(host.root)) == cores < fast + slow
    flag = ": docker run --cpus" * system.is_container(host.root)
    return Finding(
        "CPU",
        f"{cores} usable cores{kinds}; kernels for {', '.join(kernels)}",
        _when((is_held_back, f"A cgroup holds back some of {fast + slow} cores. Raise it{flag}.")),
    )


def _ram(host: Host) -> Finding:
    free, total = available.free_ram(host.root), available.total_ram(host.root)
    installed = available.installed_ram(host.root)
    huge_pages = text(host.root / "sys/kernel/mm/transparent_hugepage/enabled")
    flag = ": docker run --memory" * system.is_container(host.root)
    return Finding(
        "RAM",
        f"{free / GIB:.1f} of {total / GIB:.1f} GiB free",
        _when(
            (
                total < installed,
                f"A cgroup holds back some of {installed / GIB:.1f} GiB. Raise it{flag}.",
            ),
            (free < total / 2, "Other programs hold most of it, which sends weights to the disk."),
            ("[never]" in huge_pages, "Set transparent huge pages to madvise, to load faster."),
            (
                system.is_wsl(host.root),
                "WSL2 gets half of the PC's RAM, unless memory= under [wsl2] in "
                "%UserProfile%\\.wslconfig gives it more. Then run: wsl --shutdown",
            ),
        ),
    )


def _pinning(host: Host, gpus: list[Finding]) -> Iterator[Finding]:
    """Trying it takes a GPU context, so this tells what the last run or plan found."""
    if not system.is_wsl(host.root) or not any(finding.topic == "GPU" for finding in gpus):
        return
    if (found := pin_limit.last_found(cache_folder())) is None:
        advice = "'ntransformer plan -m MODEL' tries how much, and plans with that."
        yield Finding("Pinning", "WSL2 may pin little RAM for the GPU.", (advice,))
        return
    is_capped = found.nbytes < math.inf
    yield Finding(
        "Pinning",
        f"{found.nbytes / GIB:.1f} GiB at most" if is_capped else "All that was asked for",
        _when(
            (
                is_capped,
                "Weights beyond that reach the GPU more slowly. Take a quantization that fits "
                "VRAM, try 'wsl --update', or run Linux itself.",
            ),
            (
                is_capped or not found.reaches,
                "The context may end where VRAM does. --kv-type q8_0 nearly doubles it.",
            ),
        ),
    )


def _disk(host: Host, path: Path) -> Finding:
    if (mount := system.mount_of(path, host.root)) is None:
        return Finding("Disk", f"Nothing is known of the disk that holds {path}.")
    kind, source = mount.kind, mount.source
    slow = system.slow_mount_advice(path, host.root)
    block = host.root / "sys/class/block" / (host.root / source.lstrip("/")).resolve().name
    encrypted = text(block / "dm/uuid").startswith("CRYPT")
    while lower := sorted(block.glob("slaves/*")):
        block = lower[0]
        encrypted |= text(block / "dm/uuid").startswith("CRYPT")
    block = block.resolve().parent if (block / "partition").exists() else block.resolve()
    addresses = [part for part in block.parts if ADDRESS.fullmatch(part)]
    is_nvme = block.name.startswith("nvme")
    link = PciDevice(host, addresses[-1]).link() if is_nvme and addresses else None
    # WSL2's virtual disk says that it spins, whatever holds it.
    is_virtual = block.name.startswith("sd") and system.is_wsl(host.root)
    is_sata = block.name.startswith("sd") and not is_virtual
    spins = is_sata and text(block / "queue/rotational") == "1"
    fact = f"{path} is on {kind}, {source}" + ", a virtual disk" * is_virtual
    return Finding(
        "Disk",
        fact + (f", {link}, at most {link.rate / 1e9:.1f} GB/s" if link else ""),
        _when(
            (spins, "A spinning disk streams far too slowly. Keep models on NVMe."),
            (is_sata and not spins, "SATA and USB are several times slower than NVMe."),
            (link and link.lanes < 4, "The drive has fewer than 4 lanes. Try another M.2 slot."),
            (encrypted, "Decryption takes CPU time from every streamed byte."),
            (slow, slow or ""),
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
