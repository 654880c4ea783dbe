"""The `nvme` commands, which alone change the machine: each shows what it would do, and asks."""

import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from ntransformer.cli import console, flags
from ntransformer.cli.bars import Bars
from ntransformer.errors import InputError
from ntransformer.stored import cache_folder

if TYPE_CHECKING:
    from ntransformer.storage.nvme.change import Change
    from ntransformer.storage.nvme.guards import Disk
    from ntransformer.storage.nvme.pci import Host, PciDevice

_address = click.argument("address", required=False)
_yes = click.option("-y", "--yes", is_flag=True, help="Show the changes, but do not ask.")


@click.group(no_args_is_help=False)
def nvme() -> None:
    """Prepare a spare NVMe drive for raw reads, and give it back.

    The order is check, write, setup, and in the end restore. ADDRESS is the drive's PCI address,
    such as 0000:01:00.0. Read docs/nvme.md first.
    """


@nvme.command()
@_address
@flags.as_json
def check(address: str | None, as_json: bool) -> None:
    """List the drives and what each raw path lacks. Only reads."""
    from ntransformer.storage.nvme.survey import survey

    found = survey(_host(), _parse(address))
    if as_json:
        return console.write_json(asdict(found))
    lines = [f"IOMMU     {'on' if found.iommu else 'off'}"]
    if found.boot_settings_changed:
        lines.append("Boot      changed by 'setup --boot'; 'restore' undoes that")
    for drive in found.drives:
        size = (
            f"{console.size(drive.bytes)}, {drive.block_bytes}-byte blocks" if drive.bytes else ""
        )
        facts = (drive.state, drive.model, drive.serial and f"serial {drive.serial}", size)
        lines.append(f"Drive     {drive.address}: {', '.join(filter(None, (*facts, drive.link)))}")
        lines += [f"            {note}" for note in drive.notes]
    for path, obstacles in found.obstacles.items():
        lines.append(f"{path:<10}" + ("\n" + " " * 10).join(obstacles or ["No obstacle found."]))
    return console.write("\n".join(lines) + "\n")


@nvme.command()
@_address
@click.option("-m", "--model", required=True, metavar="MODEL", help="The model to copy.")
@click.option("--lba", metavar="N", help="Its first block. Default: GPUNVME_GGUF_LBA, or 0.")
@click.option("--serial", metavar="TEXT", help="The drive's serial number, instead of being asked.")
def write(address: str | None, model: str, lba: str | None, serial: str | None) -> None:
    """Copy a model to a spare drive, DESTROYING what is there."""

    from ntransformer.engine.loading import Source
    from ntransformer.options.gpunvme_variables import DRIVE, LBA
    from ntransformer.options.loading import parse_whole
    from ntransformer.storage.nvme.guards import spare_disk
    from ntransformer.storage.nvme.raw_copy import RawCopy
    from ntransformer.storage.nvme.write import write_copy

    first = (
        parse_whole(os.environ.get(LBA) or "0", LBA) if lba is None else parse_whole(lba, "--lba")
    )
    device = _drive(address)
    disk = spare_disk(device)
    with Bars(quiet=False) as bars:
        copy = RawCopy(Source(model, bars).file.paths, first, disk.drive)
    _describe(disk)
    console.tell(
        f"This overwrites blocks {first:,} to {copy.end - 1:,} of {disk.volumes[0].node} "
        f"({console.size(copy.nbytes)}). What they hold cannot be brought back."
    )
    if serial is None:
        serial = _ask("To go on, type the drive's serial number: ")
    if serial != disk.drive.serial:
        raise InputError("That is not the drive's serial number. Nothing was written.")
    with Bars(quiet=False) as bars:
        write_copy(disk, copy, cache_folder(), bars)
    console.tell(
        f"Written and verified. Next: sudo ntransformer nvme setup {device.address}\n"
        f"Then run with {DRIVE}={device.address} {LBA}={first}"
    )


@nvme.command()
@_address
@click.option(
    "--no-iommu",
    is_flag=True,
    help="Work without an IOMMU, as gpu-nvme and BAR1 must. Nothing then confines the drive.",
)
@click.option("--bar1", is_flag=True, help="With --no-iommu and --boot: open VRAM to the drive.")
@click.option("--boot", is_flag=True, help="Change the boot settings, if they do not suit.")
@_yes
def setup(address: str | None, no_iommu: bool, bar1: bool, boot: bool, yes: bool) -> None:
    """Hand a spare drive over to VFIO, until restore or a reboot."""
    from ntransformer.storage.nvme.boot import is_changed, options_for, plan_boot
    from ntransformer.storage.nvme.guards import spare_disk
    from ntransformer.storage.nvme.handover import plan_setup
    from ntransformer.storage.nvme.pci import VFIO_DRIVER

    if bar1 and not (no_iommu and boot):
        raise click.UsageError("--bar1 is a boot setting, and needs --no-iommu and --boot.")
    device = _drive(address)
    if device.driver != VFIO_DRIVER:
        _describe(spare_disk(device))
    if boot and (options := options_for(device.host, iommu=not no_iommu, bar1=bar1)):
        _make(plan_boot(device.host, options), yes)
        console.tell(
            "Reboot, find the drive's address again with 'check', and repeat this command."
        )
        return
    _make(plan_setup(device, iommu=not no_iommu), yes)
    console.tell(
        f"The drive is handed over. Run with GPUNVME_PCI_BDF={device.address}, as root.\n"
        "The way back: sudo ntransformer nvme restore"
    )
    if is_changed(device.host):
        console.tell("The boot settings of an earlier setup --boot stand until you restore.")


@nvme.command()
@_address
@_yes
def restore(address: str | None, yes: bool) -> None:
    """Undo all of setup, or with an address give back one drive."""
    from ntransformer.storage.nvme.boot import is_changed
    from ntransformer.storage.nvme.handover import handed_over, plan_restore

    host, address = _host(), _parse(address)
    _check_root()
    changes = plan_restore(host, address)
    _make(changes, yes)
    console.tell("Restored." if changes else "There is nothing to undo.")
    for device in handed_over(host):
        console.tell(f"{device.address} is still on VFIO. Give its address to restore it.")
    if is_changed(host):
        console.tell("The boot settings are still changed. Restore with no address to undo them.")


def _host() -> "Host":
    from ntransformer.storage.nvme.pci import Host

    return Host()


def _parse(address: str | None) -> str | None:
    from ntransformer.storage.nvme.address import parse_address

    return None if address is None else parse_address(address, "ADDRESS")


def _drive(address: str | None) -> "PciDevice":
    from ntransformer.options.gpunvme_variables import DRIVE

    address = _parse((os.environ.get(DRIVE) or None) if address is None else address)
    if address is None:
        raise InputError(
            "Give the drive's PCI address: none is assumed. 'ntransformer nvme check' lists them."
        )
    device = _host().device(address)
    device.check_is_nvme()
    _check_root()
    return device


def _check_root() -> None:
    if os.geteuid():
        raise InputError("This changes the machine, and needs root. Run it with sudo.")


def _describe(disk: "Disk") -> None:
    serial, block, blocks = disk.drive
    size = console.size(block * blocks)
    console.tell(f"Drive {disk.device.address}: {disk.model}, serial {serial}, {size}")
    for volume in disk.volumes:
        console.tell(f"  {volume.name}: {volume.signature()}")


def _ask(question: str) -> str:
    console.tell(question, end="")
    answer = sys.stdin.readline()
    if not sys.stdin.isatty() or not answer:
        console.tell("")
    return answer.strip()


def _make(changes: Sequence["Change"], yes: bool) -> None:
    from ntransformer.storage.nvme.change import make_all

    if not changes:
        return
    console.tell("\n".join(["This will:", *(f"  {change.description}" for change in changes)]))
    if not yes and _ask("Go on? [y/N] ").lower() not in ("y", "yes"):
        raise InputError("Nothing was changed. Answer y, or pass --yes.")
    make_all(changes)
