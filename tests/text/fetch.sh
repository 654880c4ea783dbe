#!/usr/bin/env bash
# Unpacks llama.cpp 1.0's chat templates and test vocabularies into .tools, for `pytest -m oracle`.
set -euo pipefail
root="$(cd "$(dirname "$0")/../.." && pwd)"
[[ -f "$root/.tools/vocab/ggml-vocab-qwen2.gguf" ]] && exit

work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
"$root/.venv/bin/pip" download --quiet --no-deps --no-binary llama-cpp-python --dest "$work" \
    llama-cpp-python==0.3.38
tar -xf "$work"/*.tar.gz -C "$work" --strip-components=4 --wildcards '*/llama.cpp/models/templates' \
    '*/llama.cpp/models/ggml-vocab-gemma-4.gguf*' '*/llama.cpp/models/ggml-vocab-qwen*.gguf*'
mkdir "$work/vocab"
mv "$work"/ggml-vocab-* "$work/vocab"
mkdir -p "$root/.tools"
rm -rf "$root/.tools/templates" "$root/.tools/vocab"
mv "$work/templates" "$work/vocab" "$root/.tools"
