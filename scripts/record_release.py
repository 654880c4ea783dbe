"""Records a release's public surface and what it stores, for tests/release/test_compatibility.py.

git worktree add ../old COMMIT && make -C ../old setup
python scripts/record_release.py ../old

All is made by the code of that checkout, and lands in tests/release/data/COMMIT.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
CHECKOUT = Path(sys.argv[1]).resolve()
sys.path[:0] = [str(CHECKOUT / "src"), str(ROOT)]

from ntransformer.cli.main import run  # noqa: E402
from ntransformer.progress import silent  # noqa: E402
from ntransformer.storage.nvme import write  # noqa: E402
from tests.models.checkpoints import LLAMA31  # noqa: E402
from tests.release import stage  # noqa: E402
from tests.sources import mock_hub  # noqa: E402

ROWS = ('{"prompt": "Héllo 日本語 🦙"}', '{"custom_id": "b", "prompt": "?!"}', '{"no": "prompt"}')
CPU = ("--device", "cpu", "--threads", "1")


def write_models(folder: Path) -> None:
    write_tiny = runpy.run_path(str(CHECKOUT / "tests/support/tiny.py"))["write_tiny"]
    shutil.copytree(LLAMA31, "checkpoint")
    assert run(["convert", "checkpoint", "-o", "converted.gguf", "-q"]) == 0
    small = {"width": 64, "heads": 2, "kv_heads": 1, "expert_ffn": 32, "experts": 2}
    write_tiny("windowed.gguf", family="gpt-oss", **small)
    write_tiny("deep.gguf", layers=6, ffn=256, kv_heads=1)
    # Q4_K needs rows of 256 values. With three different rows in a matrix, the archive stays small.
    for tensor in gguf.GGUFReader("deep.gguf", "r+").tensors:
        if tensor.data.ndim == 2 and tensor.name.startswith("blk."):
            tensor.data[:] = np.resize(tensor.data[:3], tensor.data.shape)
    for path in folder.rglob("*"):
        os.utime(path, (stage.MODIFIED, stage.MODIFIED))


def fetch_models(scratch: Path) -> None:
    with pytest.MonkeyPatch.context() as patch, mock_hub.serving(patch, scratch) as hub:
        for name in stage.NAMES:
            stage.load(name).close()
            hub.repo, hub.files = (
                "Owner/M-GGUF",
                {"m-Q8_0.gguf": Path("converted.gguf").read_bytes()},
            )
    # Names, sizes and times are all that finds a conversion again.
    for path in Path("checkpoint").iterdir():
        path.write_bytes(bytes(path.stat().st_size))
        os.utime(path, (stage.MODIFIED, stage.MODIFIED))


def store(folder: Path) -> None:
    tokens = {case: stage.continue_prompt(case, save_prompt=True).tokens for case in stage.SAVED}
    cached = {case: stage.continue_prompt(case).stats.cached_tokens for case in stage.SAVED}
    with stage.load("converted.gguf") as model:
        logits = stage.last_logits(model).tolist()
    with stage.load("deep.gguf", skip_threshold=0.5) as model:
        losses = model.plan.losses
    expected = {"tokens": tokens, "cached": cached, "losses": losses, "logits": logits}
    Path("expected.json").write_text(json.dumps(expected))
    for encoding in ("utf-8", "utf-16"):
        Path(f"{encoding}.jsonl").write_text("\r\n\r\n".join(ROWS), encoding)
        job = (f"{encoding}.jsonl", "-o", f"{encoding}-results.jsonl", "-m", "converted.gguf")
        assert run(["batch", *job, *CPU, "-n", "2", "-q"]) == 0
    with Path("drive").open("w+b") as image:
        write._transfer(
            image.fileno(), 512, stage.raw_copy(folder), folder / "cache/ntransformer", silent
        )
    stage.cubin(folder)
    stage.load_streaming().close()
    stage.load_requantized().close()
    stage.rewrite_rates(folder, portable=True)


def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=stage.MODIFIED, deep=False)


def main() -> None:
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=CHECKOUT)
    target = ROOT / "tests/release/data" / commit.decode().strip()
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch).resolve() / "stage").mkdir()
        with stage.staged(folder):
            write_models(folder)
            fetch_models(Path(scratch))
            store(folder)
            with tarfile.open(target / "stored.tar.xz", "w:xz", preset=7) as archive:
                archive.add(".", filter=anonymous)
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path[:2])}
            facts = subprocess.check_output(
                [sys.executable, "-m", "tests.release.surface"],
                stdin=subprocess.DEVNULL,
                env=environment,
            )
    (target / "surface.txt").write_bytes(facts)


if __name__ == "__main__":
    main()
