"""The tiny Hugging Face checkpoint that scripts/make_reference_logits.py wrote, and variants."""

import json
import shutil
from pathlib import Path

DATA = Path(__file__).parent / "data"
LLAMA31 = DATA / "llama31"


def copy_checkpoint(folder, **config):
    shutil.copytree(LLAMA31, folder)
    edit_json(folder / "config.json", **config)
    return folder


def edit_json(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))
