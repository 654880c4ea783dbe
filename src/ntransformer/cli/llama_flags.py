"""What each of llama.cpp's common flags comes to here. `arguments.py` applies the table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal


@dataclass(frozen=True, slots=True)
class Foreign:
    """Of a flag's fields, the first of `cases`, `ours`, `usual` and `advice` that fits wins."""

    names: str
    ours: str = ""
    """Our words for the same thing, with {} for the value."""
    takes: Literal["value", "nothing", "on or off"] = "value"
    """Some versions of llama.cpp want an "on or off" to be followed by one, and others do not."""
    cases: Mapping[str, str] = field(default_factory=dict)
    """Values that have words of their own."""
    usual: str = ""
    """Values that ask for what happens anyway, or * for all."""
    advice: str = ""
    tuning: bool = False
    """It bears only on speed or memory, so the run can go on without it."""


def _switch(names: str, ours: str = "", *, advice: str = "", tuning: bool = False) -> Foreign:
    return Foreign(names, ours, "nothing", advice=advice, tuning=tuning)


def _tuning(names: str, advice: str) -> Foreign:
    return Foreign(names, advice=advice, tuning=True)


def _sampler(names: str, off: str = "") -> Foreign:
    advice = "The samplers are --temperature, --top-k, --top-p, --min-p and --repeat-penalty."
    return Foreign(names, usual=off, advice=advice)


def _field(names: str, name: str, usual: str = "") -> Foreign:
    return Foreign(names, usual=usual, advice=f'A request to serve or batch can give "{name}".')


def _request(names: str, ours: str, name: str, usual: str = "") -> Foreign:
    advice = f'Plain generation has {ours.split()[0]}, and a request can give "{name}".'
    return Foreign(names, ours, "value" if "{}" in ours else "nothing", usual=usual, advice=advice)


_PLACED = "Weights are placed by themselves. --vram caps the GPU's share, and 'plan' shows it."
_EXPERTS = "The most used experts are cached in VRAM. See --vram and --cpu-assist."
_READ = "Weights are read into memory or streamed, never mapped. See --ram and --io."
_CORES = "--threads sets the one pool of threads, and taskset or numactl can place it."
_ROWS = "The rows of a pass follow from the memory. See --vram and --parallel."
_ONE_GPU = "One GPU is used, which --device cuda:N picks. What does not fit in it is streamed."
_KV = "KV grows as it is needed, and is reused by itself. See --ctx-size, --kv-type and --ram."
_TREES = "The guesses are sized from their measured cost. See --draft-k and --draft-nodes."
_LOG = "The log goes to stderr. See --verbose and --quiet."
_PROXY = "Put a reverse proxy before serve, which has --host, --port and --api-key."
_NGRAMS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")

_MODEL = (
    Foreign("-hf -hfr --hf-repo", "--model hf:{}"),
    Foreign("-hff --hf-file", advice="Give it with -hf, or write -m hf:OWNER/REPO:FILE."),
    Foreign("-hft --hf-token", advice="Set HF_TOKEN, or run 'hf auth login'."),
    Foreign(
        "-mu --model-url -dr --docker-repo",
        advice="-m takes a file, a folder, hf:OWNER/REPO[:QUANT] or ollama:NAME.",
    ),
    _switch("--offline", advice="Set HF_HUB_OFFLINE=1."),
    _switch("-cl --cache-list", advice="Run 'ntransformer models'."),
    _switch("--list-devices", advice="Run 'ntransformer doctor'."),
    Foreign(
        "--lora --lora-scaled --control-vector --control-vector-scaled",
        advice="Merge it into the model, as llama-export-lora does, and give that with -m.",
    ),
    Foreign(
        "-mm --mmproj -mmu --mmproj-url --image --audio --video",
        advice="Only text is supported, and -m loads a model without its projector.",
    ),
    Foreign(
        "--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx "
        "--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast -gan -gaw",
        advice="RoPE is as the file has it. For more context, give -m a file that was made for it.",
    ),
    Foreign(
        "--override-kv",
        advice="--tokenizer-pre and --chat-template override those two keys, and nothing the rest.",
    ),
)

_MACHINE = (
    Foreign(
        "-ngl --gpu-layers --n-gpu-layers",
        cases={"0": "--device cpu"},
        usual="auto",
        advice=_PLACED,
        tuning=True,
    ),
    _tuning("-ot --override-tensor -ncffn --n-cpu-ffn -fitt --fit-target -fitc --fit-ctx", _PLACED),
    Foreign("-fit --fit", takes="on or off", usual="on", advice=_PLACED, tuning=True),
    _tuning("-ncmoe --n-cpu-moe --moe-cache-mib", _EXPERTS),
    _switch("-cmoe --cpu-moe", advice=_EXPERTS, tuning=True),
    Foreign("-dev", "--device {}"),
    Foreign("-mg --main-gpu", "--device cuda:{}", cases={"0": ""}),
    Foreign("-sm --split-mode", usual="none", advice=_ONE_GPU, tuning=True),
    _tuning("-ts --tensor-split", _ONE_GPU),
    Foreign("-rpc --rpc", advice="What does not fit is streamed. 'batch --ray' uses a cluster."),
    Foreign("-ctk --cache-type-k -ctv --cache-type-v", "--kv-type {}"),
    Foreign(
        "-fa --flash-attn",
        takes="on or off",
        usual="on auto 1",
        advice="Attention is always fused, with either --kv-type.",
        tuning=True,
    ),
    Foreign("-nkvo --no-kv-offload", takes="on or off", usual="0", advice=_KV, tuning=True),
    _tuning("--cache-reuse -cram --cache-ram -ctxcp --ctx-checkpoints -dt --defrag-thold", _KV),
    _switch("--swa-full --no-cache-prompt -no-kvu --no-kv-unified", advice=_KV, tuning=True),
    _tuning("-b --batch-size -ub --ubatch-size", _ROWS),
    _switch("-nocb --no-cont-batching", advice=_ROWS, tuning=True),
    Foreign("-np --parallel", "--parallel {}", usual="1 -1"),
    Foreign("-t", "--threads {}"),
    _tuning(
        "-tb --threads-batch --threads-http -td --threads-draft --numa --prio --poll "
        "-C --cpu-mask -Cr --cpu-range --cpu-strict",
        _CORES,
    ),
    _switch("--mlock", advice=_READ, tuning=True),
    Foreign("--mmap -mmp", takes="on or off", usual="0", advice=_READ, tuning=True),
    Foreign("-dio --direct-io", "--io direct", "on or off", cases={"0": "--io buffered"}),
    Foreign("-lm --load-mode", cases={"dio": "--io direct"}, advice=_READ, tuning=True),
)

_DRAFT = (
    Foreign("-md --model-draft --spec-draft-model", "--draft-model {}"),
    Foreign("-hfd -hfrd --hf-repo-draft --spec-draft-hf", "--draft-model hf:{}"),
    Foreign("--draft --draft-n --draft-max --spec-draft-n-max", "--draft-k {}"),
    Foreign(
        "--spec-type",
        cases={"none": "--spec off", "mtp": "--spec mtp", "draft-mtp": "--spec mtp"}
        | dict.fromkeys(_NGRAMS, "--spec lookup"),
        usual="draft-simple",
        advice="--spec takes auto, off, lookup or mtp.",
    ),
    _tuning(
        "--draft-min --draft-n-min --spec-draft-n-min --draft-p-min --spec-draft-p-min", _TREES
    ),
    _tuning(
        "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -devd --device-draft "
        "-cd --ctx-size-draft -ctkd --cache-type-k-draft -ctvd --cache-type-v-draft",
        "A --draft-model is resident, and has the model's device, context and KV type.",
    ),
)

_TEXT = (
    Foreign("--predict --n-predict", "--n-tokens {}"),
    Foreign("--temp", "--temperature {}"),
    Foreign("-s", "--seed {}"),
    _request("-r --reverse-prompt", "--stop {}", "stop"),
    _request("--ignore-eos", "--ignore-eos", "ignore_eos"),
    _request("-j --json-schema -jf --json-schema-file", "--json-schema {}", "json_schema"),
    _request("--grammar --grammar-file", "--grammar {}", "grammar"),
    _request("-rea --reasoning --reasoning-effort", "--reasoning {}", "reasoning_effort", "auto"),
    _request("--reasoning-budget", "--reasoning-budget {}", "reasoning_budget_tokens", "-1"),
    Foreign(
        "--reasoning-format",
        usual="auto deepseek",
        advice="Reasoning is always kept apart from the answer. See --reasoning.",
    ),
    Foreign(
        "--chat-template-kwargs",
        advice='Plain generation has --reasoning, and a request can give "chat_template_kwargs".',
    ),
    _field("--presence-penalty", "presence_penalty", "0"),
    _field("--frequency-penalty", "frequency_penalty", "0"),
    _field("-l --logit-bias", "logit_bias"),
    Foreign("--repeat-last-n", usual="64", advice="--repeat-penalty covers the last 64 tokens."),
    _sampler("--typical --typical-p --tfs --xtc-threshold", off="1"),
    _sampler("--mirostat --xtc-probability --dry-multiplier --dynatemp-range", off="0"),
    _sampler("--top-nsigma --top-n-sigma", off="-1"),
    _sampler(
        "--samplers --sampler-seq --sampling-seq --mirostat-lr --mirostat-ent --dynatemp-exp "
        "--dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker"
    ),
    _switch("-cnv --conversation", "--chat"),
    _switch("-i --interactive -if --interactive-first", advice="Use --chat."),
    _switch("-st --single-turn", advice="For one turn, use --chat -p TEXT < /dev/null."),
    _switch("-mli --multiline-input", advice="In --chat, Alt-Enter breaks the line.", tuning=True),
    Foreign("-sys --system-prompt", "--chat --system {}"),
    Foreign("-sysf --system-prompt-file", advice='Use --system "$(cat FILE)".'),
    Foreign("--chat-template-file", "--chat-template {}"),
    Foreign("--in-prefix --in-suffix", advice="--chat-template says what surrounds a turn."),
    _switch("--no-jinja", advice="Templates are Jinja. --chat-template also takes a name."),
    _switch("-e --escape", advice="-p is taken as it is. Write $'a\\nb' in the shell, or use -f."),
    _switch("-sp --special --verbose-prompt", advice="--json and 'tokenize' give the tokens."),
    Foreign(
        "--keep",
        advice="--chat drops its oldest turns and keeps --system. Other text ends at --ctx-size.",
        tuning=True,
    ),
    _switch(
        "--context-shift", advice="Text ends at --ctx-size, and --chat drops its oldest turns."
    ),
    _switch("--prompt-cache-all", advice="--save-prompt keeps the prompt in --prompt-cache."),
)

_SERVER = (
    Foreign("-a --alias", "--alias {}"),
    Foreign("--api-key-file", advice='Set NTRANSFORMER_API_KEY="$(cat FILE)", or use --api-key.'),
    Foreign("--cors-origins", advice="serve has --allow-origin, once for each origin."),
    Foreign("--ssl-key-file --ssl-cert-file --api-prefix --path", advice=_PROXY),
    Foreign("--slot-save-path", advice="--prompt-cache keeps prompts in a folder."),
    Foreign("--models-dir --models-preset", advice="serve takes several -m, or --all."),
    Foreign("--sleep-idle-seconds", "--unload-after {}", cases={"-1": ""}),
    Foreign("--models-max", usual="1", advice="Of several -m, one is loaded at a time."),
    _tuning("-to --timeout", "A request has no time limit. -n and --max-queue bound the work."),
    _switch("--no-webui --no-ui", advice="The chat page is always at /. --api-key guards the API."),
    _switch("--slots --props", advice="GET /status tells what serve is doing.", tuning=True),
    _switch(
        "--embedding --embeddings --rerank --reranking",
        advice="serve only generates text. Keep llama-server for that model.",
    ),
)

_OUTPUT = (
    _switch("--usage", "--help"),
    _switch("--log-verbose", "--verbose"),
    _switch("--log-disable --no-perf --no-show-timings", "--quiet"),
    _tuning("-lv --verbosity --log-verbosity", _LOG),
    Foreign("--log-file", advice=f"{_LOG} Redirect it with 2> FILE."),
    _switch("--log-prefix --log-timestamps", advice=_LOG, tuning=True),
    Foreign(
        "-co --color --log-colors",
        takes="on or off",
        usual="on auto",
        advice="Set NO_COLOR=1.",
        tuning=True,
    ),
)

_ALREADY_SO = Foreign(
    "--jinja -cb --cont-batching -kvu --kv-unified -kvo --kv-offload --cache-prompt --no-mmap "
    "--no-mmproj --no-context-shift --no-warmup --no-escape --no-display-prompt --simple-io "
    "-no-cnv --no-conversation --prompt-cache-ro --metrics --webui --ui --no-slots --perf "
    "--show-timings --progress --ids",
    takes="nothing",
    usual="*",
)

# llama-bench has other meanings for some letters.
_BENCH = (
    Foreign("-p --n-prompt", "--prompt-tokens {}"),
    Foreign("--n-gen", "--n-tokens {}"),
    Foreign("-d --n-depth", "--depth {}"),
    Foreign("-r --repetitions", "--repeat {}"),
    Foreign("-pg", advice="Use --prompt-tokens and -n, or --depth to decode after a prompt."),
    Foreign(
        "-o --output -oe --output-err",
        cases={"json": "--json", "md": "--markdown"},
        advice="Use --json or --markdown.",
    ),
    _switch("--no-warmup", advice="One warm-up precedes the runs of --repeat.", tuning=True),
)


def _by_name(*rows: Foreign) -> Mapping[str, Foreign]:
    return MappingProxyType({name: row for row in rows for name in row.names.split()})


_COMMON = _by_name(*_MODEL, *_MACHINE, *_DRAFT, *_TEXT, *_SERVER, *_OUTPUT, _ALREADY_SO)


def table(command: str | None) -> Mapping[str, Foreign]:
    return {**_COMMON, **_by_name(*_BENCH)} if command == "bench" else _COMMON


def values() -> Mapping[tuple[str, str], str | None]:
    """For flags that we share, llama.cpp's values that we spell otherwise. None is our default."""
    endless = str(2**31)
    return {
        ("--n-tokens", "-1"): endless,
        ("--n-tokens", "-2"): endless,
        ("--ctx-size", "0"): None,
        ("--threads", "-1"): None,
        ("--threads", "0"): None,
        ("--parallel", "-1"): None,
        ("--chunks", "-1"): None,
        ("--reasoning-budget", "-1"): None,
        ("--reasoning", "default"): None,
        ("--top-k", "-1"): "0",
        ("--device", "none"): "cpu",
        **{("--device", f"CUDA{number}"): f"cuda:{number}" for number in range(16)},
    }
