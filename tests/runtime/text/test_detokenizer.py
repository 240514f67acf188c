import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmctl.runtime.text.detokenizer import Detokenizer

TEXTS = st.text("ab é€😀\n", max_size=20)


def stream(tokenizer, ids, stop=(), prompt="b", **options):
    """The text, and how many tokens it took to meet a stop string."""
    detokenizer, taken, met = Detokenizer(tokenizer, tokenizer.encode(prompt), stop, **options), "", None
    for count, token in enumerate(ids, 1):
        if detokenizer.push(token):
            met = met or count
        assert detokenizer.text.startswith(taken)
        taken = detokenizer.text
    detokenizer.finish()
    assert detokenizer.text.startswith(taken)
    return detokenizer.text, met


@given(TEXTS, TEXTS, st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=3), st.data())
def test_streamed_text_is_the_whole_text_up_to_the_first_stop(pair, start, rest, stops, data):
    tokenizer, theirs = pair
    prompt, whole = tokenizer.encode("b" + start + "\n"), tokenizer.encode("b" + start + "\n" + rest)
    if whole[: len(prompt)] != prompt:
        return
    new = whole[len(prompt) :]
    new.insert(data.draw(st.integers(0, len(new))), theirs.eos_token_id)
    ends = [(rest.find(stop) + len(stop), rest.find(stop)) for stop in stops if stop in rest]
    expected = rest[: min(ends)[1]] if ends else rest

    detokenizer, stopped = Detokenizer(tokenizer, prompt, tuple(stops)), False
    for token in new:
        stopped = detokenizer.push(token)
        assert expected.startswith(detokenizer.text)
    detokenizer.finish()
    assert (detokenizer.text, stopped) == (expected, bool(ends))


@given(st.lists(st.integers(0, 271), max_size=30), st.lists(st.integers(0, 271), max_size=30))
def test_bytes_that_are_no_text_stream_as_they_decode(byte_level, prompt, ids):
    detokenizer = Detokenizer(byte_level, prompt, ())
    for token in ids:
        detokenizer.push(token)
    detokenizer.finish()
    assert detokenizer.text == byte_level.decode(ids)


@given(
    st.lists(st.sampled_from(["a", "b", "|", "<|user|>", "<|end|>"]), max_size=12),
    st.lists(
        st.sampled_from(["ab", "aab", "<|user|>", "b<|", "end", "|>a", "|><|", "||", "a<|end|>b"]), max_size=3
    ),
    st.booleans(),
    st.integers(0, 6),
)
def test_stops_match_with_and_without_special_tokens_after_min_tokens(byte_level, pieces, stops, skip, least):
    def expected():
        spelled = []  # Each character so far, and whether the text shows it.
        for count, piece in enumerate(pieces, 1):
            for character in piece:
                spelled.append((character, len(piece) == 1 or not skip))
                shown = [each for each in spelled if each[1]]
                cuts = [
                    "".join(letter for letter, visible in view[: -len(stop)] if visible)
                    for view in ([spelled, shown] if spelled[-1][1] else [spelled])
                    for stop in stops
                    if "".join(letter for letter, _ in view).endswith(stop)
                ]
                if cuts and count > least:
                    return min(cuts), count
        return "".join(letter for letter, visible in spelled if visible), None

    ids = [byte_level.encode(piece)[0] for piece in pieces]
    assert stream(byte_level, ids, stops, skip_special_tokens=skip, min_tokens=least) == expected()


@given(st.lists(st.tuples(st.sampled_from(["\ufffd", "😀", "a", "é"]), st.integers(1, 30)), max_size=5))
def test_real_replacement_characters_are_kept(pair, runs):
    tokenizer, text = pair[0], "".join(character * count for character, count in runs)
    ids = tokenizer.encode("b\n" + text)[len(tokenizer.encode("b\n")) :]
    assert stream(tokenizer, ids, prompt="b\n") == (text, None)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40)), max_size=6))
def test_long_runs_of_broken_bytes_stream_as_they_decode(byte_level, runs):
    ids = [byte_level.encode("😀")[index] for index, count in runs for _ in range(count)]
    ids += byte_level.encode("😀")
    assert stream(byte_level, ids)[0] == byte_level.decode(ids)


@pytest.mark.parametrize("part", [slice(None), slice(1), slice(-1, None)])
def test_a_run_of_replacement_characters_is_decoded_in_short_windows(pair, monkeypatch, part):
    tokenizer, sizes = pair[0], []
    ids, decode = tokenizer.encode("\n\ufffd")[len(tokenizer.encode("\n")) :][part] * 500, tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **how: sizes.append(len(ids)) or decode(ids, **how))
    assert stream(tokenizer, ids)[0] == decode(ids)
    assert max(sizes) < 70
