"""`llmctl run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from llmctl.cli import options
from llmctl.recipes.errors import InputError


def _sampling(flag: str, metavar: str | None, description: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=description, rich_help_panel="Sampling")


def run(
    prompts: Annotated[list[str] | None, typer.Argument(metavar="PROMPT", help="Texts to continue.")] = None,
    *,
    source: options.RecipeFlags,
    input_file: Annotated[
        Path | None,
        typer.Option(
            "--input", metavar="FILE", help="A prompt a line, or JSONL, JSON, CSV, Parquet. - is stdin."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", metavar="DIR", help="Write --input's results here, as JSONL. Resumes."),
    ] = None,
    replicas: Annotated[
        int | None, typer.Option("--replicas", metavar="N", min=1, help="With --output: N engines, on Ray.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Make each prompt a user's turn in a chat.")] = False,
    system: Annotated[
        str | None,
        typer.Option(
            "--system", metavar="TEXT", help="A system message for chats without one. Implies --chat."
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, _sampling("--max-tokens", "N", "The most tokens to add. Default: 32.")
    ] = None,
    temperature: Annotated[
        float | None, _sampling("--temperature", "T", "0, the default, is greedy.")
    ] = None,
    top_p: Annotated[float | None, _sampling("--top-p", "P", "Sample from the likeliest share P.")] = None,
    top_k: Annotated[int | None, _sampling("--top-k", "K", "Sample from the K likeliest tokens.")] = None,
    min_p: Annotated[
        float | None, _sampling("--min-p", "P", "Drop tokens below P times the likeliest.")
    ] = None,
    stop: Annotated[list[str] | None, _sampling("--stop", "S", "End before this text. Repeatable.")] = None,
    stop_token_ids: Annotated[
        list[int] | None, _sampling("--stop-token-id", "ID", "End at this token. Repeatable.")
    ] = None,
    seed: Annotated[int | None, _sampling("--seed", "N", "Make sampling repeatable.")] = None,
    n: Annotated[int | None, _sampling("-n", "N", "Continuations for each prompt.")] = None,
    ignore_eos: Annotated[
        bool | None, _sampling("--ignore-eos", None, "Go on past the end-of-text token.")
    ] = None,
    logprobs: Annotated[bool | None, _sampling("--logprobs", None, "With --json: each new token's.")] = None,
    prompt_logprobs: Annotated[
        bool | None, _sampling("--prompt-logprobs", None, "With --json: each prompt token's.")
    ] = None,
    top_logprobs: Annotated[
        int | None, _sampling("--top-logprobs", "K", "With --json: the K likeliest tokens at each place.")
    ] = None,
    logit_bias: Annotated[
        list[str] | None, _sampling("--logit-bias", "ID=X", "Add X to this token's logit. Repeatable.")
    ] = None,
    bad_words: Annotated[
        list[str] | None, _sampling("--bad-word", "S", "Never write this word. Repeatable.")
    ] = None,
    bad_token_ids: Annotated[
        list[str] | None,
        _sampling(
            "--bad-token-id", "ID[,ID...]", "Never write this token, or this run of tokens. Repeatable."
        ),
    ] = None,
    add_special_tokens: Annotated[
        bool | None,
        _sampling(
            "--add-special-tokens/--no-add-special-tokens",
            None,
            "Let the tokenizer add its BOS. Default: yes.",
        ),
    ] = None,
    skip_special_tokens: Annotated[
        bool | None,
        _sampling(
            "--skip-special-tokens/--no-skip-special-tokens",
            None,
            "Leave special tokens out of the text. Default: yes.",
        ),
    ] = None,
    min_tokens: Annotated[int | None, _sampling("--min-tokens", "N", "No end token before so many.")] = None,
    repetition_penalty: Annotated[
        float | None, _sampling("--repetition-penalty", "X", "Above 1, discourage tokens seen so far.")
    ] = None,
    presence_penalty: Annotated[
        float | None, _sampling("--presence-penalty", "X", "Lower the logits of tokens in the output.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, _sampling("--frequency-penalty", "X", "The same, for each time that they are.")
    ] = None,
    beam_width: Annotated[
        int | None, _sampling("--beam-width", "N", "Search N beams; -n of them are printed.")
    ] = None,
    length_penalty: Annotated[
        float | None, _sampling("--length-penalty", "X", "Higher favours longer beams. Default: 1.")
    ] = None,
    cache_priority: Annotated[
        int | None, _sampling("--cache-priority", "N", "0 to 100: how long cached blocks are kept.")
    ] = None,
    json_schema: Annotated[
        Path | None, _sampling("--json-schema", "FILE", "Write JSON that satisfies this schema.")
    ] = None,
    regex: Annotated[
        str | None, _sampling("--regex", "R", "Write text that matches this as a whole.")
    ] = None,
    lora: Annotated[
        Path | None, typer.Option("--lora", metavar="DIR", help="A PEFT adapter, for prompts that name none.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Continue prompts, building the engine first if need be. Greedy unless told otherwise."""
    from llmctl.api.prompt_run import RunSettings, guided_by, start_run
    from llmctl.cli.run_output import print_results

    sampling = {
        "max_tokens": max_tokens,
        "min_tokens": min_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "seed": seed,
        "n": n,
        "stop": stop,
        "stop_token_ids": stop_token_ids,
        "ignore_eos": ignore_eos,
        "logprobs": logprobs,
        "prompt_logprobs": prompt_logprobs,
        "top_logprobs": top_logprobs,
        "bad_words": bad_words,
        "add_special_tokens": add_special_tokens,
        "skip_special_tokens": skip_special_tokens,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "beam_width": beam_width,
        "length_penalty": length_penalty,
        "cache_priority": cache_priority,
        "logit_bias": dict(map(_bias, logit_bias)) if logit_bias else None,
        "bad_token_ids": list(map(_token_run, bad_token_ids)) if bad_token_ids else None,
        "guided_decoding": guided_by(json_schema, regex),
    }
    settings = RunSettings(sampling, lora, chat=chat, system=system, as_json=as_json or bool(output))
    chosen, opened = source.selection().load()
    if output or replicas:
        if prompts or not (input_file and output):
            raise InputError(
                "--output and --replicas work through a file; give --input FILE and --output DIR"
            )
        from llmctl.cli.run_batch import write_results

        return write_results(input_file, output, replicas, settings, chosen, opened)
    options.meet_ranks(chosen, opened)
    with start_run(prompts or [], input_file, settings, chosen, opened) as started:
        print_results(started, as_json=as_json)


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise InputError(
            f"--logit-bias takes a token id and a number, as in 42=-5, not {text!r:.60}"
        ) from None


def _token_run(text: str) -> list[int]:
    try:
        return [int(token) for token in text.split(",")]
    except ValueError:
        raise InputError(f"--bad-token-id takes token ids, as in 42 or 42,7, not {text!r:.60}") from None
