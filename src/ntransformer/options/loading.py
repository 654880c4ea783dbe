"""How a model is to be loaded: the keywords of `load`, checked before any slow work."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from ntransformer.errors import InputError
from ntransformer.program.states import KV_TYPES
from ntransformer.storage.nvme.address import parse_address

MAX_THREADS = 1024
MAX_PARALLEL = 2048
MAX_DRAFT_DEPTH = 256
MAX_DRAFT_NODES = 2047
RAW_READERS = ("vfio", "gpu-nvme")
READERS = ("auto", "direct", "buffered", "cufile", *RAW_READERS)
CPU_KERNELS = ("plain", "avx2", "avx-vnni", "avx512")
SLOWEST_LINK = 1e6
SPEC_MODES = ("auto", "off", "lookup", "mtp")
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(%|b|[kmgt](?:ib?|b)?)\s*", re.IGNORECASE)


class ReaderChoice(NamedTuple):
    name: str
    address: str = ""
    """Of a raw drive."""
    lba: int = 0


LONGEST_DEFAULT_CONTEXT = 1 << 21
"""Memory sets no limit where all layers have windows, yet every page has a place in a table."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    device: str = "auto"
    vram: str | int | None = None
    ram: str | int | None = None
    ctx_size: int | None = None
    threads: int | None = None
    cpu_assist: str = "auto"
    kv_type: str = "f16"
    io: str = "auto"
    """A raw reader names its drive and the model's first block, as in vfio:0000:01:00.0@2048."""
    bar1_gpu: str | None = None
    """Not a flag. The GPU's PCI address, which asks that a raw drive write straight into VRAM."""
    max_vram_layers: int | None = None
    max_ram_layers: int | None = None
    """Not flags. A tier holds at most so many layers' worth of weights."""
    parallel: int = 1
    """The KV pool holds this many whole contexts. Shorter sequences share it, however many."""
    kv_tokens: int | None = None
    """Not a flag. Sizes the pool in tokens instead, for `parallel` sequences of known lengths."""
    spec: str = "auto"
    draft_model: str | os.PathLike[str] | None = None
    ollama_store: str | None = None
    """Not a flag. Where a draft is sought, in place of Ollama's usual stores."""
    self_spec: bool = False
    draft_k: int | None = None
    draft_nodes: int | None = None
    skip_threshold: float | None = None
    early_exit: float | None = None
    requant_q4k: bool = False
    low_bit_copies: bool = True
    """Not a flag. Without them `self_spec` only drops groups, so that the two can be compared."""
    cpu_kernels: str | None = None
    slow_link: str | float | None = None
    """With these two, `bench` stands in for a lesser machine."""

    def __post_init__(self) -> None:
        if not isinstance(self.device, str) or not re.fullmatch(
            r"auto|cpu|cuda(:\d{1,4})?", self.device
        ):
            raise InputError(f"--device {self.device!r} is unknown. Use auto, cpu, cuda or cuda:N.")
        _check_choice("--cpu-assist", self.cpu_assist, ("auto", "on", "off"))
        _check_choice("--kv-type", self.kv_type, tuple(KV_TYPES))
        self._check_storage()
        if self.cpu_kernels is not None:
            _check_choice("--cpu-kernels", self.cpu_kernels, CPU_KERNELS)
        if self.slow_link is not None and parse_rate(self.slow_link, "--link") < SLOWEST_LINK:
            raise InputError(f"--link {self.slow_link!r} is below 1MB/s. Write it like 6.5GB/s.")
        if self.ctx_size is not None:
            _check_count("--ctx-size", self.ctx_size, 1 << 30)
        if self.threads is not None:
            _check_count("--threads", self.threads, MAX_THREADS)
        _check_count("--parallel", self.parallel, MAX_PARALLEL)
        for flag, size in (("--vram", self.vram), ("--ram", self.ram)):
            if size is not None:
                parse_size(size, flag, whole=1)
        self._check_speculation()
        _check_cosine("--skip-threshold", self.skip_threshold)
        _check_cosine("--early-exit", self.early_exit)
        _check_switch("--requant-q4k", self.requant_q4k)

    def _check_storage(self) -> None:
        if self.reader.address and self.requant_q4k is True:
            raise InputError(
                f"--io {self.reader.name} streams the drive's copy of the file, which "
                "--requant-q4k cannot change. Pass only one."
            )
        if self.self_spec is True and (self.max_vram_layers, self.max_ram_layers) != (None, None):
            raise InputError(
                "--self-spec chooses what stays resident. Unset GPUNVME_MAX_VRAM_LAYERS and "
                "GPUNVME_MAX_RAM_LAYERS, and use --vram and --ram."
            )

    def _check_speculation(self) -> None:
        _check_choice("--spec", self.spec, SPEC_MODES)
        _check_switch("--self-spec", self.self_spec)
        if not isinstance(self.draft_model, str | os.PathLike | None):
            raise InputError(f"--draft-model must be a path or name, not {self.draft_model!r:.40}.")
        if self.draft_model is not None and self.self_spec:
            raise InputError("--draft-model and --self-spec are two ways to draft. Pass only one.")
        if self.spec == "mtp" and self.self_spec:
            raise InputError("--spec mtp and --self-spec are two ways to draft. Pass only one.")
        if self.draft_k is not None:
            _check_count("--draft-k", self.draft_k, MAX_DRAFT_DEPTH)
        if self.draft_nodes is not None:
            _check_count("--draft-nodes", self.draft_nodes, MAX_DRAFT_NODES)

    @property
    def reader(self) -> ReaderChoice:
        name, _, drive = self.io.partition(":") if isinstance(self.io, str) else (self.io, "", "")
        if name not in RAW_READERS:
            _check_choice("--io", self.io, READERS)
            return ReaderChoice(name)
        address, at, lba = drive.partition("@")
        if not address:
            raise InputError(
                f"--io {name} needs a drive, and none is assumed. Set GPUNVME_PCI_BDF, or write "
                f"{name}:0000:01:00.0. 'ntransformer nvme check' lists the drives."
            )
        first = parse_whole(lba, "The block after the @ of --io") if at else 0
        return ReaderChoice(name, parse_address(address, "--io"), first)

    @property
    def drafts(self) -> bool:
        """Whether any weights may be loaded to guess with."""
        return self.spec in ("auto", "mtp")

    @property
    def is_lossy(self) -> bool:
        return self.requant_q4k or self.skip_threshold is not None or self.early_exit is not None

    def exact(self) -> "Options":
        """With every lossy mode off."""
        return replace(self, skip_threshold=None, early_exit=None, requant_q4k=False)

    def context(self, trained: int) -> int:
        """The context that a model trained on `trained` tokens gets, if memory holds it."""
        return min(self.ctx_size or LONGEST_DEFAULT_CONTEXT, trained)


def parse_size(size: str | int, flag: str, whole: int | None = None) -> int:
    """Bytes. GB is decimal; GiB and a bare G are binary; a percentage is of `whole`."""
    if isinstance(size, int) and not isinstance(size, bool) and size >= 0:
        return size
    if isinstance(size, str) and len(size) < 40 and (match := _SIZE.fullmatch(size)):
        number, unit = float(match[1]), match[2].lower()
        if unit != "%":
            base = 1000 if unit[1:] == "b" else 1024
            return int(number * base ** "bkmgt".index(unit[0]))
        if whole is not None and number <= 100:
            return int(whole * number / 100)
    raise InputError(f"{flag} {size!r} is not a size. Write it like 23GiB, 500MB or 80%.")


def parse_whole(text: str, name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InputError(f"{name} must be a whole number, 0 or more, not {text!r:.40}.")
    return int(text)


def parse_rate(rate: str | float, flag: str) -> float:
    """Bytes a second."""
    try:
        value = parse_size(rate.removesuffix("/s"), flag) if isinstance(rate, str) else rate
    except InputError:
        value = 0
    if not value > 0:
        raise InputError(f"{flag} {rate!r} is not a rate. Write it like 6.5GB/s.")
    return float(value)


def _check_choice(flag: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{flag} {value!r} is unknown. Use one of: {', '.join(choices)}.")


def _check_switch(flag: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{flag} must be True or False, not {value!r}.")


def _check_cosine(flag: str, value: object) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise InputError(f"{flag} is a cosine above 0 and at most 1, not {value!r}.")


def _check_count(flag: str, value: object, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise InputError(f"{flag} must be a whole number from 1 to {most}, not {value!r}.")
