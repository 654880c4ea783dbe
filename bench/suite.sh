#!/usr/bin/env bash
# Times the synthetic models of docs/performance.md, and prints a line of JSON or text for each test.
#
#     MEMORY=/dev/shm DISK=/var/tmp bench/suite.sh [PART]...
#
# The parts are those of ALL below. Each makes its files in MEMORY, a tmpfs of 64 GB, copies them to
# DISK where it times the disk, and deletes them. It needs about 110 GB of RAM.
set -uo pipefail
cd "$(dirname "$0")"

ALL=(resident dense draft batch small disk q6 experts)
CAP=(--vram 23GiB --ram 42GiB)
PYTHON="${PYTHON:-python3}"
memory="$(mktemp -d -p "${MEMORY:-/dev/shm}")"
disk="$(mktemp -d -p "${DISK:-/var/tmp}")"
trap 'rm -rf "$memory" "$disk"' EXIT

nt() { "$PYTHON" -m ntransformer "$@"; }
show() { printf '\n$ %s  (at %d s)\n' "${*//$memory\//}" "$SECONDS"; "$@"; }
bench() { show nt bench --json -q "$@"; }
portable() { "$PYTHON" -c 'import compare; exec(compare.PORTABLE)' bench --json -q "$@"; }

# SHAPE TYPE. Sets $model. Only one large file fits, so the one before it goes.
use() {
    model="$memory/$1-$2.gguf"
    [[ -f "$model" ]] && return
    [[ "$1" == llama-8b ]] || rm -f "$memory"/llama-70b-* "$memory"/qwen*
    nt synth -q --shape "$1" --type "$2" -o "$model"
}

on_disk() {
    dd if="$model" of="$disk/model.gguf" bs=16M oflag=direct status=none
    bench -m "$disk/model.gguf" --prompt-tokens 0 "$@"
    rm "$disk/model.gguf"
}

resident() {
    for type in q8_0 q4_k_m; do
        use llama-8b "$type"
        bench -m "$model" --depth 0,4096
        show portable -m "$model" --depth 0,4096
    done
    bench -m "$model" --prompt-tokens 32768 -n 0 --repeat 1
    show "$PYTHON" ops.py "$model" --rows 1,512
    show "$PYTHON" quants.py
    rm "$memory/llama-8b-q8_0.gguf"
}

dense() {
    use llama-70b q4_k_m
    bench -m "$model" "${CAP[@]}" --prompt-tokens 256,512,2048 -n 8
    show portable -m "$model" "${CAP[@]}" --prompt-tokens 512,2048 -n 8 --repeat 2
    bench -m "$model" "${CAP[@]}" --cpu-assist off --prompt-tokens 256 -n 4 --repeat 2
    bench -m "$model" "${CAP[@]}" --depth 20480 --prompt-tokens 0 -n 8 --repeat 2
    nt plan -m "$model" "${CAP[@]}" >/dev/null
    time show nt -m "$model" "${CAP[@]}" -p Hello -n 1 -q
}

draft() {
    use llama-8b q4_k_m
    local small="$model"
    use llama-70b q4_k_m
    show "$PYTHON" speculation.py round -m "$model" --draft-model "$small" "${CAP[@]}" --rounds 6
}

batch() {
    use llama-70b q4_k_m
    show "$PYTHON" throughput.py -m "$model" "${CAP[@]}"
}

small() {
    use llama-70b q4_k_m
    bench -m "$model" --vram 6GiB --ram 42GiB --prompt-tokens 0 -n 4 --repeat 2
}

disk() {
    use llama-70b q4_k_m
    on_disk --vram 23GiB --ram 8GiB -n 1 --repeat 1
}

q6() {
    use llama-70b q6_k
    bench -m "$model" "${CAP[@]}" --prompt-tokens 0 -n 4 --repeat 2
}

experts() {
    use qwen3-30b-a3b q8_0
    on_disk --vram 11GiB --ram 12GiB -n 8
}

for part in "${@:-${ALL[@]}}"; do
    [[ " ${ALL[*]} " == *" $part "* ]] || { echo "No part $part. Choose from: ${ALL[*]}" >&2; exit 1; }
    "$part"
done
