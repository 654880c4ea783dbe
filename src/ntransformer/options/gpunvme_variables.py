"""What the C++ NTransformer's GPUNVME_* variables mean here. A front end passes them in."""

from collections.abc import Mapping
from typing import Any

from ntransformer.options.loading import RAW_READERS, parse_whole
from ntransformer.storage.nvme.address import parse_address

DRIVE, LBA, GPU = "GPUNVME_PCI_BDF", "GPUNVME_GGUF_LBA", "GPUNVME_GPU_BDF"
CAPS = (
    ("GPUNVME_MAX_VRAM_LAYERS", "max_vram_layers"),
    ("GPUNVME_MAX_RAM_LAYERS", "max_ram_layers"),
)


def with_gpunvme(chosen: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
    """Keywords for `Options`. What was `chosen` wins.

    No variable selects gpu-nvme: its set-up has frozen a machine, so it must be asked for by name.
    """
    found = dict(chosen)
    for variable, keyword in CAPS:
        if text := environment.get(variable):
            found.setdefault(keyword, parse_whole(text, variable))
    io = found.get("io", "auto")
    if (drive := environment.get(DRIVE)) and io in ("auto", *RAW_READERS):
        io = f"{'vfio' if io == 'auto' else io}:{parse_address(drive, DRIVE)}"
    if io.partition(":")[0] in RAW_READERS:
        if (lba := environment.get(LBA)) and ":" in io and "@" not in io:
            io += f"@{parse_whole(lba, LBA)}"
        if gpu := environment.get(GPU):
            found["bar1_gpu"] = parse_address(gpu, GPU)
    return found | {"io": io}
