"""Other people's clients, as they are installed."""

import json
import os
import subprocess
import sys

import pytest

from tests.serve.servers import KEY, program

pytestmark = pytest.mark.heavy

QUESTIONS = [
    {
        "goal": f"How do I fold {number} shirts?",
        "sols": ["Flat, on a table.", "In a café"],
        "label": number % 2,
    }
    for number in range(9)
]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_guidellm_completes_its_requests(server, tiny_llama, tmp_path, path):
    options = {
        "backend": f"openai_http,target={server.url},api_key={KEY},request_format={path}",
        "tokenizer": f"hf_auto,model={tiny_llama}",
        "profile": "concurrent,streams=4",
        "constraint": "max_requests,count=12",
        "data": "synthetic_text,prompt_tokens=32,output_tokens=8",
        "output": "json,path=report.json",
    }
    flags = [f"--{name}=kind={value}" for name, value in options.items()]
    subprocess.run([program("guidellm"), "run", *flags, "--disable-console"], cwd=tmp_path, check=True)
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert not benchmark["requests"]["errored"]
    assert [each["output_tokens"] for each in benchmark["requests"]["successful"]] == [8] * 12


def test_lm_eval_scores_the_server_as_it_does_transformers(server, tiny_llama, tmp_path):
    pytest.importorskip("tenacity", reason="needs the dev-heavy extra")
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "shirts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "goal",
        "doc_to_choice": "sols",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "shirts.yaml").write_text(json.dumps(task))

    def loglikelihoods(kind, arguments):
        command = [
            sys.executable,
            "-m",
            "lm_eval",
            "--model",
            kind,
            "--model_args",
            arguments,
            "--device=cpu",
        ]
        command += ["--tasks=shirts", "--include_path=.", "--batch_size=4", "--log_samples"]
        env = {**os.environ, "OPENAI_API_KEY": KEY, "HF_DATASETS_CACHE": str(tmp_path / "datasets")}
        subprocess.run([*command, "--output_path", kind], cwd=tmp_path, env=env, check=True)
        (samples,) = (tmp_path / kind).rglob("samples_*.jsonl")
        rows = map(json.loads, samples.read_text().splitlines())
        return [float(score) for row in rows for score, _ in row["filtered_resps"]]

    url = f"{server.url}/v1/completions"
    ours = loglikelihoods("local-completions", f"model=tiny,tokenizer={tiny_llama},base_url={url}")
    assert len(ours) == 2 * len(QUESTIONS)
    assert ours == pytest.approx(loglikelihoods("hf", f"pretrained={tiny_llama},dtype=float32"), abs=1e-3)
