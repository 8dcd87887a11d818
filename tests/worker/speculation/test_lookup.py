import random
from itertools import islice

from fake_model import request
from hypothesis import given
from hypothesis import strategies as st

from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.speculation.answers import AnswerStore
from ropeway.worker.speculation.lookup import _ALL_ORDERS, _LONG_ORDERS, _guesses, _Text
from ropeway.worker.speculation.ngrams import NgramIndex


def guesser(prompt):
    """Returns a function that adds to the output, and gives the next guesses."""
    sequence = Sequence(0, request(0), None, 0, protected=False)
    text = _Text(sequence, AnswerStore())

    def guess(more, count):
        sequence.output += more.encode()
        return bytes(each.token for each in islice(_guesses(text.matches(_ALL_ORDERS)), count)).decode()

    sequence.output += prompt.encode()
    return guess


def test_the_longest_match_wins_over_later_ones():
    assert guesser("a red fox. a blue hen. ")("a red", 4) == " fox"


def test_of_equal_matches_the_commonest_wins():
    assert guesser("-x1 +x1 *x2 ")("/x", 1) == "1"


def test_a_repetition_goes_on_past_the_end_of_the_text():
    assert guesser("")("abcab", 7) == "cabcabc"


def test_a_copy_goes_on_after_a_token_that_was_changed():
    guess = guesser("uvwxyz1ABC\n")

    assert guess("uvwxyz", 1) == "1"
    assert guess("2", 3) == "ABC"


def test_a_long_prompt_is_indexed_over_several_iterations():
    guess = guesser("." * 5000 + "a red fox")

    assert [guess(more, 3) for more in ("a r", "ed", " ")] == ["", "", "fox"]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.integers(0, 12), st.booleans())
def test_a_short_text_has_every_match_however_it_arrives(tokens, cut, only_long):
    orders = _LONG_ORDERS if only_long else _ALL_ORDERS
    index = NgramIndex()
    index.tokens.extend(tokens[:cut])
    index.matches(tokens[:cut], orders)
    index.tokens.extend(tokens[cut:])

    expected = {
        end: max(length for length in range(end + 1) if tokens[end - length : end] == tokens[len(tokens) - length :])
        for end in range(1, len(tokens))
    }
    assert index.matches(tokens, orders) == {end: length for end, length in expected.items() if length >= orders[0]}


def test_a_search_reads_no_more_of_a_long_text_than_of_a_short_one():
    class Counting(list):
        reads = 0

        def __getitem__(self, at):
            self.reads += 1
            return super().__getitem__(at)

    def reads(tokens):
        index = NgramIndex()
        index.tokens.extend(tokens)
        for _ in range(len(tokens) // 1000):
            index.matches(tokens, _ALL_ORDERS)
        index.tokens = Counting([*tokens, 1])
        assert index.matches([*tokens, 1], _ALL_ORDERS)
        return index.tokens.reads

    assert reads([1] * 100_000) == reads([1] * 1000) >= reads(random.Random(0).choices(range(3), k=100_000))
