#!/usr/bin/env bash
# Copies the chat page's libraries, unmodified, and their licences from their npm packages.
# To refresh one, change its version here, run this, and then `pytest -m load tests/page`.
set -euo pipefail

MARKDOWN_IT=15.2.2
DOMPURIFY=3.5.2
HIGHLIGHT=11.13.0
# The browser build of markdown-it holds these too.
BUNDLED=(entities linkify-it mdurl punycode.js uc.micro)

vendor="$(cd "$(dirname "$0")/.." && pwd)/src/ntransformer/server/page/static/vendor"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT

npm install --prefix "$work" --silent --ignore-scripts --no-audit --no-fund \
    "markdown-it@$MARKDOWN_IT" "dompurify@$DOMPURIFY" "@highlightjs/cdn-assets@$HIGHLIGHT"
cd "$work/node_modules"

rm -rf "$vendor"
mkdir -p "$vendor"
cp markdown-it/dist/browser/markdown-it.esm.min.mjs dompurify/dist/purify.es.mjs \
    @highlightjs/cdn-assets/es/highlight.min.js "$vendor"
cp dompurify/LICENSE "$vendor/LICENSE.dompurify"
cp @highlightjs/cdn-assets/LICENSE "$vendor/LICENSE.highlight"
for name in markdown-it "${BUNDLED[@]}"; do
    cp "$name"/LICENSE* "$vendor/LICENSE.${name%.js}"
done
