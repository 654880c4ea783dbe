#!/usr/bin/env bash
# Usage: scripts/setup_system.sh [--check | --nvme-only] [--nvme-bdf BDF] [flags of 'nvme setup']
#   --check      only report
#   --nvme-only  hand the drive over, and leave the boot settings alone
# With neither, the boot settings are changed too if they must be. See docs/nvme.md.
set -euo pipefail
# sudo resets PATH, which would hide the checkout's own environment.
PATH="$PATH:$(dirname "$0")/../.venv/bin"

action=setup boot=(--boot) rest=()
while (($#)); do
    case "$1" in
    --check) action=check boot=() ;;
    --nvme-only) boot=() ;;
    --nvme-bdf=*) rest+=("${1#*=}") ;;
    --nvme-bdf)
        (($# > 1)) || { echo "Error: --nvme-bdf needs a PCI address." >&2 && exit 1; }
        rest+=("$2") && shift
        ;;
    -h | --help) exec sed -n '2,5s/^# //p' "$0" ;;
    *) rest+=("$1") ;;
    esac
    shift
done
exec ntransformer nvme "$action" "${boot[@]}" "${rest[@]}"
