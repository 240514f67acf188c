"""The requests that the executor holds: from an order to sequences, and from a step's draws to deltas."""

import math
from array import array
from dataclasses import dataclass
from typing import cast

import numpy as np
from msgspec.structs import replace

from llmctl.recipes.errors import InputError
from llmctl.runtime.executor.guidance import Guidance
from llmctl.runtime.executor.messages import Ended, PromptDelta, Submit, TokenDelta, Update
from llmctl.runtime.executor.results import Candidates, Results
from llmctl.runtime.lora.adapter import Adapter
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.beams import BeamSearch
from llmctl.runtime.scheduler.drafting import Draft
from llmctl.runtime.scheduler.logit_rules import LogitRules
from llmctl.runtime.scheduler.lookahead import Lookahead
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.scheduler import Scheduler
from llmctl.runtime.scheduler.sequence import Sequence
from llmctl.runtime.scheduler.speculation import Turn


@dataclass(slots=True)
class Drawn:
    """Whose the results of a step are."""

    outputs: dict[Sequence, int]
    """The sequences whose draw is an output token, and their rows."""
    drafts: dict[int, tuple[Draft, range]]
    """By row, with the rows of the draft's own draws."""
    scored: list[Sequence]
    """For each part of the results' `scores`."""
    turn: Turn | None = None


class Requests:
    def __init__(self, setup: Setup, plan: MemoryPlan, scheduler: Scheduler, guidance: Guidance) -> None:
        self._setup, self._plan, self._scheduler, self._guidance = setup, plan, scheduler, guidance
        self.unfinished: dict[int, dict[int, Sequence]] = {}
        """By request, then by output. A search has only its first beam here."""
        self._searches: dict[int, BeamSearch] = {}

    def add(self, order: Submit, *, shares_blocks: bool = True) -> None:
        """Queue a request's sequences. Raises InputError if the KV cache could never hold one."""
        sampling, options, prompt = order.sampling, self._setup.options, array("i", order.prompt_ids)
        searches, rules = sampling.beam_width > 1, LogitRules.of(sampling, len(prompt))
        count = 1 if searches else len(sampling.seeds)
        # Even without reuse, the samples of one request share their prompt.
        private = f"{order.request_id}".encode() if count > 1 else None
        root = b"" if options.kv_cache_config.enable_block_reuse else private
        root = root + order.adapter.digest if order.adapter and root is not None else root
        drafts = None if searches or (rules and rules.depend_on_tokens) else options.speculative_config
        sequences: dict[int, Sequence] = {}
        for index in range(count):
            sequences[index] = Sequence(
                *(order.request_id, index, sampling, prompt, len(prompt), sampling.max_len),
                rules=rules,
                adapter=order.adapter,
                root=root if shares_blocks else None,
                leader=sequences.get(0),
                lookahead=Lookahead.of(drafts),
                max_draft_len=drafts.max_draft_len if drafts and drafts.on_device else 0,
                beam_group=order.request_id if searches else None,
                num_slots=sampling.beam_width,
                num_scored=sampling.score_from,
            )
        if not self._scheduler.cache.can_ever_fit(sequences[0]):
            if sampling.open_ended and (most := self._plan.cache_tokens // sampling.beam_width) > len(prompt):
                shorter = replace(sampling, max_len=min(most, sampling.max_len), open_ended=False)
                return self.add(replace(order, sampling=shorter), shares_blocks=shares_blocks)
            beams = f" in each of {sampling.beam_width} beams" if searches else ""
            raise InputError(
                f"the request may reach {sampling.max_len} tokens{beams}, but the KV cache holds "
                f"{self._plan.capacity} (bound by {self._plan.bound}); lower its max_tokens, "
                "or allow a larger KV cache"
            )
        if sampling.grammar:
            self._guidance.start(order.request_id, sampling.grammar)
        else:
            for sequence in sequences.values():
                self._scheduler.add(sequence)
        self.unfinished[order.request_id] = sequences
        if searches:
            self._searches[order.request_id] = BeamSearch(sequences[0])

    def queue_compiled(self, update: Update, *, wait: bool) -> None:
        """Queue the requests whose grammar is ready, and fail those whose grammar is refused."""
        for request_id, grammar in self._guidance.compiled(wait=wait):
            if isinstance(grammar, str):
                self.fail(request_id, grammar, update)
                continue
            for sequence in self.unfinished.get(request_id, {}).values():
                sequence.grammar = grammar
                self._scheduler.add(sequence)

    def fail(self, request_id: int, error: str, update: Update) -> None:
        if self.end(request_id):
            update.ended.append(Ended(request_id, error))

    def end(self, request_id: int) -> bool:
        """Stop all of a request's sequences. False if it has ended already."""
        sequences, search = self.unfinished.pop(request_id, {}), self._searches.pop(request_id, None)
        for sequence in search.beams if search else sequences.values():
            self._scheduler.finish(sequence)
        self._guidance.drop(request_id)
        return bool(sequences)

    def end_output(self, request_id: int, index: int) -> None:
        sequences = self.unfinished.get(request_id, {})
        if sequence := sequences.pop(index, None):
            self._scheduler.finish(sequence)
            if not sequences:
                self.end(request_id)

    def advance(self, drawn: Drawn, results: Results, update: Update) -> None:
        """Give each sequence its tokens. One that ended after the step was launched drops the surplus."""
        for sequence, scores in zip(drawn.scored, results.scores, strict=True):
            if not np.isfinite(scores.logprobs).all():
                self._fail(sequence, math.nan, update)
            elif not sequence.finished:
                cached = sequence.cached_tokens or 0
                update.prompts.append(
                    PromptDelta(sequence.request_id, cached, scores.logprobs.tolist(), scores.top)
                )
        tokens, logprobs, beam_rows = results.tokens, results.logprobs, dict[Sequence, int]()
        for sequence, row in drawn.outputs.items():
            sequence.num_in_flight -= 1
            if sequence.finished:
                continue
            if sequence.cached_tokens and len(sequence.tokens) == sequence.prompt_len and not sequence.index:
                update.prompts.append(PromptDelta(sequence.request_id, sequence.cached_tokens))
            for draw in _verify(sequence, row, tokens, *drawn.drafts[row]) if row in drawn.drafts else (row,):
                if not logprobs[draw] > -math.inf:
                    self._fail(sequence, logprobs[draw], update)
                elif sequence.beam_group is not None:
                    beam_rows[sequence] = row
                else:
                    reason = sequence.append(tokens[draw])
                    delta = TokenDelta(
                        sequence.request_id,
                        sequence.index,
                        tokens[draw],
                        logprobs[draw],
                        results.time,
                        reason,
                    )
                    if sequence.rules and sequence.sampling.top_logprobs:
                        delta.top = results.candidates[draw].top(sequence.sampling.top_logprobs)
                    update.tokens.append(delta)
                    if reason:
                        self.end_output(sequence.request_id, sequence.index)
                if sequence.finished:
                    break
        for request_id in dict.fromkeys(beam.request_id for beam in beam_rows if not beam.finished):
            candidates = [results.candidates[beam_rows[beam]] for beam in self._searches[request_id].beams]
            self._advance_search(request_id, candidates, results.time, update)

    def _advance_search(
        self, request_id: int, candidates: list[Candidates], time: float, update: Update
    ) -> None:
        search = self._searches[request_id]
        parents, sampling = search.beams, search.beams[0].sampling
        count = parents[0].num_candidates  # A row has more if another request of its group needed more.
        ids, logprobs = (np.stack([row[:count] for row in part]) for part in zip(*candidates, strict=True))
        tops = [each.top(sampling.top_logprobs) or None for each in candidates]
        if children := search.advance(ids, logprobs, tops, time):
            self._scheduler.branch(parents, children)
            return
        if len(search.finished) < len(sampling.seeds):  # Too few tokens had a finite log-probability.
            self._fail(parents[0], math.nan, update)
            return
        self.end(request_id)
        for index, (_, path) in enumerate(search.finished[: len(sampling.seeds)]):
            deltas = [
                TokenDelta(request_id, index, token, logprob, at, None, top)
                for token, logprob, at, top in path
            ]
            deltas[-1].finish_reason = "stop" if deltas[-1].token_id in sampling.stop_ids else "length"
            update.tokens += deltas

    def _fail(self, sequence: Sequence, logprob: float, update: Update) -> None:
        """The sampler reports NaN for logits that are not numbers, and minus infinity if no token is left."""
        forbidden = logprob == -math.inf and bool(
            sequence.grammar or (sequence.rules and sequence.rules.forbids)
        )
        if not forbidden and self._may_be_infected(sequence):
            self.end(sequence.request_id)
            adapter = cast("Adapter | None", sequence.adapter)
            order = Submit(sequence.request_id, sequence.tokens.tolist(), sequence.sampling, adapter)
            self.add(order, shares_blocks=False)
        elif not sequence.finished:
            why = _FORBIDDEN.format(" that the grammar allows" if sequence.grammar else "")
            self.fail(sequence.request_id, why if forbidden else self._overflow(sequence), update)
        if not forbidden:  # Its keys and values may be NaN too, which no other request must start from.
            self._scheduler.cache.forget()

    def _may_be_infected(self, sequence: Sequence) -> bool:
        """Whether it started from cached blocks, and its request has no result yet and so can start again.

        Attention spreads one token's NaN to the tokens before it in its chunk, which others may share.
        """
        if sequence.finished or not sequence.cached_tokens or sequence.sampling.prompt_logprobs:
            return False
        outputs = self.unfinished[sequence.request_id].values()
        return (sequence.beam_group is not None or len(outputs) == len(sequence.sampling.seeds)) and all(
            len(each.tokens) == each.prompt_len for each in (sequence, *outputs)
        )

    def _overflow(self, sequence: Sequence) -> str:
        dtype = str(self._setup.dtype).removeprefix("torch.")
        if dtype == "float16":
            return (
                "the logits are NaN or infinite, since the model's values overflow float16; "
                "set dtype: bfloat16 or float32"
            )
        damaged = "the checkpoint or the adapter" if sequence.adapter else "the checkpoint"
        return f"the logits are NaN or infinite in {dtype}; {damaged} is probably damaged, so get it again"


_FORBIDDEN = "every token{} is forbidden; ban fewer tokens, name fewer stop tokens, or lower min_tokens"


def _verify(sequence: Sequence, row: int, tokens: list[int], draft: Draft, rows: range) -> list[int]:
    """The draws that are output tokens: the sequence's own, and one after each right guess."""
    draws = tokens[rows.start : rows.stop]
    if sequence.lookahead:
        sequence.lookahead.learn(tokens[row], draws)
    return [row, *(rows[index] for index in draft.accepted(tokens[row], draws))]
