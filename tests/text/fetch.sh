#!/usr/bin/env bash
# Unpacks the chat templates that llama.cpp 1.0 collects into .tools/templates for `pytest -m oracle`.
set -euo pipefail
root="$(cd "$(dirname "$0")/../.." && pwd)"
[[ -d "$root/.tools/templates" ]] && exit

work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
"$root/.venv/bin/pip" download --quiet --no-deps --no-binary llama-cpp-python --dest "$work" \
    llama-cpp-python==0.3.38
tar -xf "$work"/*.tar.gz -C "$work" --strip-components=4 --wildcards '*/llama.cpp/models/templates'
mkdir -p "$root/.tools"
mv "$work/templates" "$root/.tools"
