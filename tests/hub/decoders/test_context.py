import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.graphs import law
from xnnconfigs.core import routine
from xnnconfigs.hub.decoders import skipping
from xnnconfigs.hub.decoders.cache import RewindGuard
from xnnconfigs.hub.decoders.context import Context, Skipping
from xnnconfigs.hub.decoders.decoding import ContextLimits
from xnnconfigs.hub.decoders.drafters.lookup import Lookup, longest_match
from xnnconfigs.hub.decoders.rules import Rules

pytestmark = pytest.mark.unit


CAPACITY, CHUNK, BAD = 20, 6, 9


def digest(tokens):
    return float(hash(tuple(tokens)) % 2**20)


class File:
    """The real bookkeeping around a model whose logit is a hash of all that its cache holds."""

    def __init__(self, drafts=0, rows=1, keeps_prefix=True, is_recurrent=False):
        plan = Skipping(ContextLimits(CAPACITY, CHUNK), 1, rows, drafts, keeps_prefix)
        self.context = Context(plan, RewindGuard(0, 0) if is_recurrent else None, Rules())
        self.drafters = [Lookup(self.context, False)] if drafts else []
        self.cache, self.runs, self.is_recurrent = [None] * CAPACITY, [], is_recurrent

    def model(self, ids, start, rows):
        start, ids = min(int(start), CAPACITY - ids.shape[1]), ids[0].tolist()
        if BAD in ids:
            raise IndexError
        if self.is_recurrent:
            assert not start or self.cache[start:] == [None] * (CAPACITY - start)
            self.cache[start:] = [None] * (CAPACITY - start)
        self.cache[start : start + len(ids)] = ids
        self.runs.append(len(ids))
        return torch.tensor([[[digest(self.cache[: start + row + 1])] for row in rows.tolist()]])

    def region(self, name, inputs):
        owner = next(x for x in (self, self.context, *self.drafters) if hasattr(x, name))
        found = getattr(owner, name)(*inputs)
        return [found] if torch.is_tensor(found) else found or []

    def feed(self, ids, at):
        routines = {"forward": skipping.routine(self.drafters)}
        call = [torch.tensor([ids]), torch.tensor([at])]
        return routine.run("forward", call, routines, self.region)[0].flatten().tolist()

    def read(self, text):
        self.runs = []
        return [self.feed(text[at : at + CHUNK], at) for at in range(0, len(text), CHUNK)][-1]


FORMS = st.sampled_from(
    [{}, {"drafts": 3}, {"drafts": 5, "keeps_prefix": False}, {"rows": 3}, {"is_recurrent": True}]
)
MOVES = st.tuples(
    st.sampled_from(["on", "on", "on", "again", "back"]),
    st.integers(0, CAPACITY),
    st.lists(st.integers(0, 1), min_size=1, max_size=1)
    | st.lists(st.integers(0, 1), min_size=2, max_size=CHUNK),
)


@law
@given(FORMS, st.lists(MOVES, min_size=10, max_size=25))
def test_each_call_gives_the_logits_of_the_text_that_was_fed(form, moves):
    file, text = File(**form), []
    for kind, cut, ids in moves:
        if kind == "again" or len(text) + len(ids) > CAPACITY:
            text = [*text[:cut], *ids][:CAPACITY]
            assert file.read(text)[-1] == digest(text)
            continue
        text = (
            text[: max(len(text) - cut % 4, 0)]
            if kind == "back" and not file.is_recurrent
            else text
        )
        got, text = file.feed(ids, len(text)), text + ids
        count = min(len(ids), form.get("rows", 1))
        assert got == [digest(text[: end + 1]) for end in range(len(text) - count, len(text))]


@pytest.mark.parametrize(
    ("form", "runs"),
    [({}, [1, 1, 2]), ({"keeps_prefix": False}, [6, 6, 3]), ({"is_recurrent": True}, [6, 6, 3])],
)
def test_a_second_turn_runs_each_known_chunks_last_token_and_the_new_ones(form, runs):
    file = File(**form)
    file.read([1, 2] * 6 + [3])
    file.read([1, 2] * 6 + [3, 4, 5])
    assert file.runs == runs


def test_a_recurrent_state_goes_on_where_it_is_and_refuses_to_go_back():
    file = File(is_recurrent=True)
    file.read([1, 2, 3])
    assert file.read([1, 2, 3, 4, 5]) == [digest([1, 2, 3, 4, 5])] and file.runs == [2]
    with pytest.raises(IndexError):
        file.feed([7], 2)
    assert file.feed([6], 5) == [digest([1, 2, 3, 4, 5, 6])]


def test_accepted_drafts_need_no_run():
    file, text = File(drafts=3), [1, 2, 3, 4, 5, 6, 7, 1, 2]
    file.read(text)
    file.runs = []
    for token in (3, 4, 5, 6):
        text = [*text, token]
        assert file.feed([token], len(text) - 1) == [digest(text)]
    assert file.runs == [4]


def test_a_failed_call_and_one_past_the_capacity_leave_nothing_false_behind():
    file, text = File(), [1, 2] * 10
    with pytest.raises(IndexError):
        file.read([1, 2, BAD])
    assert file.read(text) == [digest(text)]
    file.feed([5, 5], CAPACITY + 3)
    assert file.read(text) == [digest(text)]


@law
@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_the_longest_match_is_the_latest_of_its_length(text):
    def length(place):
        return max(
            n for n in range(min(place, 8) + 1) if text[place - n : place] == text[len(text) - n :]
        )

    wanted = max((length(place), place) for place in range(len(text)))
    wanted = wanted if wanted[0] else (0, 0)
    assert (
        tuple(map(int, longest_match(torch.tensor([*text, 1]), torch.tensor([len(text)]))))
        == wanted
    )
