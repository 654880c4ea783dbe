"""Kernel options for the next boot, in a file of our own: nothing of the user's is edited."""

import shutil
from collections.abc import Sequence

from ntransformer.errors import StorageError
from ntransformer.storage.nvme.bar1 import STATIC_BAR1, has_static_bar1
from ntransformer.storage.nvme.change import Change
from ntransformer.storage.nvme.pci import Host

DROP_IN = "etc/default/grub.d/99-ntransformer.cfg"
MENU = "boot/grub/grub.cfg"
BACKUP = "boot/grub/grub.cfg.before-ntransformer"


def options_for(host: Host, *, iommu: bool, bar1: bool) -> list[str]:
    """None if the running kernel will do."""
    if host.has_iommu() == iommu and (not bar1 or has_static_bar1(host)):
        return []
    options = ["intel_iommu=on", "iommu=pt"] if iommu else ["intel_iommu=off", "amd_iommu=off"]
    return options + [f"nvidia.NVreg_RegistryDwords={STATIC_BAR1}"] * bar1


def is_changed(host: Host) -> bool:
    return (host.root / DROP_IN).exists()


def plan_boot(host: Host, options: Sequence[str]) -> list[Change]:
    drop_in, menu, backup = (host.root / name for name in (DROP_IN, MENU, BACKUP))
    line = " ".join(options)
    if host.tool("update-grub") is None or not menu.is_file():
        raise StorageError(
            "Boot settings can be changed only where update-grub manages them. Add these to the "
            f"kernel's command line yourself, and reboot: {line}"
        )

    def back_up() -> None:
        shutil.copy2(menu, backup)

    def add() -> None:
        # The recovery entries do not take this variable, so they stay a way back.
        variable = "GRUB_CMDLINE_LINUX_DEFAULT"
        setting = f'{variable}="${variable} {line}"\n'
        _regenerate(host, f"# 'ntransformer nvme restore' removes this file.\n{setting}")

    # An earlier backup is the one from before any change of ours.
    changes = [] if is_changed(host) else [Change(f"Copy {menu} to {backup}", back_up)]
    return [*changes, Change(f"Boot with '{line}': write {drop_in} and run update-grub", add)]


def plan_unboot(host: Host) -> list[Change]:
    def remove() -> None:
        # Made anew and not copied back, since the backup may name kernels that are gone by now.
        _regenerate(host, None)
        (host.root / BACKUP).unlink(missing_ok=True)

    description = f"Remove {host.root / DROP_IN} and run update-grub, for the next boot"
    return [Change(description, remove)] if is_changed(host) else []


def _regenerate(host: Host, contents: str | None) -> None:
    """On failure both files are as they were."""
    drop_in, menu = host.root / DROP_IN, host.root / MENU

    def put(text: str | None) -> None:
        if text is None:
            drop_in.unlink(missing_ok=True)
        else:
            drop_in.parent.mkdir(parents=True, exist_ok=True)
            drop_in.write_text(text)

    before, menu_before = drop_in.read_text() if drop_in.exists() else None, menu.read_bytes()
    try:
        put(contents)
        host.run("update-grub")
    except BaseException:
        put(before)
        if menu.read_bytes() != menu_before:
            menu.write_bytes(menu_before)
        raise
