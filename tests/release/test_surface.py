"""Everything public. A name may be added here, with its documentation; none may ever go."""

import inspect
import re
import subprocess
from dataclasses import fields
from pathlib import Path

import ntransformer
from ntransformer import capi
from ntransformer.capi.options import NAMES
from ntransformer.cli.generate import generate
from ntransformer.cli.main import COMMANDS
from ntransformer.engine.generation import Settings
from ntransformer.engine.keywords import Keywords
from tests.server.live import serving, write_model

MODEL = "-m/--model"
MACHINE = (
    "-c/--ctx-size --device --vram --ram --threads --streaming --cpu-assist --kv-type --io "
    "--draft-model --self-spec --spec --draft-k --draft-nodes --skip-threshold --early-exit "
    "--requant-q4k"
)
TEXT = (
    "-n/--n-tokens -t/--temperature --top-k --top-p --min-p --repeat-penalty --seed "
    "--chat-template --tokenizer-pre --prompt-cache"
)
VOICE = "-v/--verbose -q/--quiet"
FLAGS = {
    "generate": f"{MODEL} {MACHINE} {TEXT} {VOICE} -p/--prompt -f/--file --stop --chat --system "
    "--save-prompt --benchmark --json --delta-model --version --ignore-eos --json-schema "
    "--grammar --reasoning --reasoning-budget",
    "serve": f"{MODEL} {MACHINE} {TEXT} {VOICE} --host --port --api-key --allow-host "
    "--allow-origin --max-body --max-queue --parallel --all -a/--alias --unload-after",
    "batch": f"{MODEL} {MACHINE} {TEXT} {VOICE} source -o/--output --parallel --ray --json "
    "--ordered --chat",
    "models": f"{VOICE} --json",
    "models list": f"{VOICE} --json",
    "models pull": f"{VOICE} model --json",
    "models rm": f"{VOICE} names --json",
    "plan": f"{MODEL} {MACHINE} {VOICE} --link --disk --cpu-kernels --json",
    "bench": f"{MODEL} {MACHINE} {VOICE} --prompt-tokens -n/--n-tokens --depth --parallel "
    "--repeat --routing --link --cpu-kernels --accept --readers --markdown --json",
    "perplexity": f"{MODEL} {MACHINE} {VOICE} -f/--file --chunks --tokenizer-pre --json",
    "tokenize": f"{MODEL} {VOICE} -p/--prompt -f/--file --no-bos --no-parse-special "
    "--tokenizer-pre --json",
    "convert": f"{VOICE} source -o/--output --type --force",
    "synth": f"{VOICE} --shape --type -o/--output --layers --routing --force",
    "doctor": f"{MODEL} --json",
    "nvme": "",
    "nvme check": "address --json",
    "nvme setup": "address --no-iommu --bar1 --boot -y/--yes",
    "nvme write": f"address {MODEL} --lba --serial",
    "nvme restore": "address -y/--yes",
    "c-api": "--cflags --libs --libdir",
}
LOADING = (
    "ctx_size device vram ram threads cpu_assist kv_type io spec draft_model self_spec draft_k "
    "draft_nodes skip_threshold early_exit requant_q4k chat_template tokenizer_pre prompt_cache"
)
SETTINGS = "min_p repeat_penalty seed stop ignore_eos save_prompt"
HEADER = """
    typedef void *nt_engine_t;
    typedef int (*nt_text_callback_t)(const char *text, void *user);
    nt_engine_t nt_engine_create(void);
    void nt_engine_destroy(nt_engine_t engine);
    int nt_engine_set_option(nt_engine_t engine, const char *name, const char *value);
    int nt_engine_load(nt_engine_t engine, const char *path);
    char *nt_engine_generate(nt_engine_t engine, const char *prompt, int max_tokens,
        float temperature, int top_k, float top_p);
    int nt_engine_stream(nt_engine_t engine, const char *prompt, int max_tokens,
        float temperature, int top_k, float top_p, nt_text_callback_t callback, void *user);
    void nt_free(char *text);
    const char *nt_engine_error(nt_engine_t engine);
    int nt_engine_vocab_size(nt_engine_t engine);
    int nt_engine_n_layers(nt_engine_t engine);
    int nt_engine_hidden_size(nt_engine_t engine);
"""


def words(text):
    return set(text.split())


def flags_of(commands, prefix=""):
    found = {}
    for command in commands:
        found[prefix + command.name] = {"/".join(flag.opts) for flag in command.params}
        found |= flags_of(getattr(command, "commands", {}).values(), f"{command.name} ")
    return found


def test_commands_and_flags():
    assert flags_of([generate, *COMMANDS]) == {name: words(each) for name, each in FLAGS.items()}


def test_every_flag_is_documented():
    pages = " ".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
    mentioned = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", pages))
    flags = {flag for each in FLAGS.values() for flag in words(each) if flag.startswith("-")}
    assert [flag for flag in flags if not mentioned & set(flag.split("/"))] == []


def test_python():
    errors = words("BudgetError ContextError DeviceError Error InputError ModelError StorageError")
    assert set(ntransformer.__all__) == errors | words(
        "Content Model Reasoning Result ScoredToken ToolCall __version__ load"
    )
    assert all(issubclass(getattr(ntransformer, name), ntransformer.Error) for name in errors)
    keywords = inspect.signature(ntransformer.load).parameters
    assert set(keywords) == words(f"model {LOADING} parallel streaming progress")
    assert {name for name in vars(ntransformer.Model) if not name.startswith("_")} == words(
        "generate stream events chat generate_many logits tokenize detokenize plan close "
        "agenerate achat astream aevents"
    )
    assert set(Settings.__annotations__) == words(f"max_tokens temperature top_k top_p {SETTINGS}")
    assert Keywords.__annotations__.keys() - Settings.__annotations__ == words(
        "tools tool_choice parallel_tool_calls json_schema grammar reasoning reasoning_budget "
        "logprobs"
    )
    result = {field.name: field.type for field in fields(ntransformer.Result)}
    assert set(result) == words(
        "text tokens finish_reason stats reasoning tool_calls reasoning_tokens stop_string logprobs"
    )
    assert {field.name for field in fields(result["stats"])} == words(
        "prompt_tokens cached_tokens prompt_seconds decode_seconds decode_tokens passes "
        "streamed_bytes drafted_tokens accepted_tokens decode_passes draft_seconds expert_hits"
    )


def test_routes(tmp_path, cache_home):
    with serving(write_model(tmp_path / "m.gguf")) as live:
        routes = live.service.app.routes
    assert {f"{method}:{route.path}" for route in routes for method in route.methods} == words(
        "POST:/v1/chat/completions POST:/v1/completions GET:/v1/models GET:/v1/models/{name:path} "
        "POST:/v1/responses POST:/v1/messages POST:/v1/messages/count_tokens "
        "GET:/health HEAD:/health GET:/metrics GET:/status GET:/ GET:/page/{name:path}"
    )


def test_c():
    folder = Path(capi.__file__).parent
    header = subprocess.check_output(["cc", "-E", "-P", folder / "include/ntransformer.h"])
    assert header.decode().split() == HEADER.split()
    symbols = subprocess.check_output(
        ["nm", "-Dg", "--defined-only", folder / "libntransformer.so"]
    )
    exported = set(re.findall(r" ([a-z]\w+)$", symbols.decode(), re.M))
    assert exported == set(re.findall(r"(nt_\w+)\(", HEADER))
    assert set(NAMES) == words(f"{LOADING} {SETTINGS} chat verbose")
