"""The real command under a crowd, and lm-eval."""

import json
import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import ntransformer
from ntransformer.formats.gguf.model_file import open_model
from tests.server.live import metric, send, serve_command, until

pytestmark = pytest.mark.load

TEXT = "/v1/completions"


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


def test_a_crowd_of_which_a_third_hangs_up_loses_no_answer_and_leaks_nothing(cli, path):
    prompts = [[n % 3] * 40 + [n] * (1 + n % 30) for n in range(50)]
    with ntransformer.load(path, device="cpu", threads=1) as model:
        results = model.generate_many(prompts, max_tokens=12, seed=1, ignore_eos=True)

    def client(number):
        chance = random.Random(number)
        which, stream, leaves = chance.randrange(50), chance.random() < 0.5, number % 3 == 0
        body = {"prompt": prompts[which], "seed": 1, "ignore_eos": True, "stream": stream}
        with closing(send(port, TEXT, body | {"max_tokens": 900 if leaves else 12})) as connection:
            if leaves:
                # At once, after the headers, or in mid-answer.
                if stream and (lines := chance.randrange(3)):
                    connection.getresponse().read(lines - 1)
                return None
            text = connection.getresponse().read().decode()
        events = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
        answer = "".join(
            json.loads(e)["choices"][0]["text"] for e in (events if stream else [text])
        )
        return answer == results[which].text

    def crowd(numbers):
        with ThreadPoolExecutor(64) as clients:
            verdicts = list(clients.map(client, numbers))
        until(lambda: not metric(port, "sequences_running") + metric(port, "sequences_waiting"))
        assert metric(port, "kv_pages_used") == 0
        return verdicts, metric(port, "process_resident_memory_bytes") / 2**20

    # So small a pool keeps many waiting for pages, and a leak would soon stall it.
    with serve_command(cli, "-m", path, "--parallel", 1) as (process, port):
        files = metric(port, "process_open_fds")
        rounds = [crowd(range(first, first + 500)) for first in range(0, 2000, 500)]
        assert sum(verdicts.count(True) for verdicts, _ in rounds) == 1333
        assert metric(port, 'requests_total{outcome="ok"}') >= 1333
        assert metric(port, 'requests_total{outcome="error"}') == 0
        until(lambda: metric(port, "process_open_fds") <= files + 2)
        memory = [round(mib, 1) for _, mib in rounds]
        print(f"MiB after each 500 requests: {memory}")
        assert memory[-1] - memory[1] < 3
        process.terminate()
        log = process.communicate(timeout=60)[1].decode().splitlines()
        assert all(
            line.startswith((f"POST {TEXT}", "Warning: stderr was not read")) for line in log[:-1]
        )


def test_lm_eval_scores_a_task_as_the_logits_do(live, path, tmp_path):
    metadata = open_model(path).metadata
    vocabulary = {text: n for n, text in enumerate(metadata["tokenizer.ggml.tokens"])}
    in_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": in_bytes,
        "decoder": in_bytes,
    }
    tokenizer["model"] = {"type": "BPE", "vocab": vocabulary, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    sums = [{"q": f"{n} + 1 =", "options": [str(n), str(n + 1)], "right": 1} for n in range(8)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, sums)))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "sums.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "options",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    command = [tool("lm_eval"), "--model", "local-completions", "--tasks", "sums.yaml"]
    command += ["--model_args", f"model=tiny,base_url={live.url}{TEXT},tokenizer={tmp_path}"]
    command += ["--batch_size", "4", "--log_samples", "--output_path", "out"]
    environment = os.environ | offline | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]

    (samples,) = tmp_path.glob("out/*/samples_sums*")
    samples = [json.loads(line) for line in samples.read_text().splitlines()]
    assert len(samples) == 8
    with ntransformer.load(path, device="cpu", threads=1) as model:
        for sample in samples:
            question = sample["doc"]["q"]
            for option, (got, _) in zip(
                sample["doc"]["options"], sample["filtered_resps"], strict=True
            ):
                tokens = list(f"{question} {option}".encode())
                logits = model.logits(tokens).astype(np.float64)
                logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
                wanted = sum(logprobs[i - 1, tokens[i]] for i in range(len(question), len(tokens)))
                assert float(got) == pytest.approx(wanted, abs=1e-4)
