#!/usr/bin/env bash
# Gives one drive back, or undoes all set-up: scripts/restore_nvme.sh [BDF]. See docs/nvme.md.
set -euo pipefail
# sudo resets PATH, which would hide the checkout's own environment.
PATH="$PATH:$(dirname "$0")/../.venv/bin"
exec ntransformer nvme restore "$@"
