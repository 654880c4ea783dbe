#!/usr/bin/env bash
# Hands a spare NVMe drive over to VFIO: scripts/setup_nvme.sh [BDF]. See docs/nvme.md.
set -euo pipefail
# sudo resets PATH, which would hide the checkout's own environment.
PATH="$PATH:$(dirname "$0")/../.venv/bin"
exec ntransformer nvme setup "$@"
