"""PCI addresses, as sysfs spells them."""

import re

from ntransformer.errors import InputError

ADDRESS = re.compile(r"([0-9a-f]{4,5}:)?[0-9a-f]{2}:[01][0-9a-f]\.[0-7]")


def parse_address(text: str, source: str) -> str:
    """Takes lspci's short form too."""
    match = ADDRESS.fullmatch(text.lower())
    if match is None:
        raise InputError(
            f"{source}: {text!r:.40} is not a PCI address such as 0000:01:00.0. "
            "'ntransformer nvme check' lists the drives."
        )
    return match[0] if match[1] else f"0000:{match[0]}"
