"""The ranks' facts reach the last rank through a real store, in any order and for any size of job."""

from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import HashStore

from lightning_distinit.consistency import exchange
from lightning_distinit.consistency.exchange import Exchange

FACTS = st.dictionaries(st.sampled_from("ab"), st.dictionaries(st.just("x"), st.integers(0, 2)))


class Counting:
    def __init__(self):
        self.store, self.requests, self.sent = HashStore(), 0, 0

    def __getattr__(self, name):
        def request(*arguments):
            self.requests += 1
            self.sent += sum(len(str(one)) for one in arguments)
            return getattr(self.store, name)(*arguments)

        return request


@given(st.lists(FACTS, min_size=2, max_size=6).flatmap(lambda one: st.permutations(list(enumerate(one)))))
def test_the_last_rank_learns_what_every_rank_has_reported(arrivals):
    store = HashStore()
    *early, last = [Exchange("job", rank, len(arrivals)).post(store, "p", facts) for rank, facts in arrivals]
    assert not any(early)
    assert store.num_keys() == 0
    for topic in "ab":
        reported = {rank: facts[topic] for rank, facts in arrivals if facts.get(topic)}
        differs = len({one["x"] for one in reported.values()}) > 1
        learnt = {rank: facts for facts, ranks in last.get(topic, ()) for rank in ranks}
        assert learnt == (reported if differs else {})


def test_a_rank_that_agrees_sends_only_a_digest():
    store, facts = Counting(), {"topic": {"long": "x" * 10_000}}
    reports = [Exchange("job", rank, 10_000).post(store, "p", facts) for rank in range(9_999)]
    assert not any(reports)
    assert store.requests == 2 * 9_999 + 1
    assert store.sent < 100 * 10_000
    last = Exchange("job", 9_999, 10_000).post(store, "p", {"topic": {"long": "y"}})
    assert [ranks for _, ranks in last["topic"]] == [list(range(9_999)), [9_999]]


def test_a_settled_topic_sends_no_details():
    store = Counting()
    for rank in range(100):
        facts = {"old": {"long": f"{rank:50000}"}, "new": {"x": rank // 99}}
        last = Exchange("job", rank, 100).post(store, "p", facts, lambda topic: topic == "old")
    assert list(last) == ["new"]
    assert store.sent < 2 * 50_000


def test_ranks_that_all_differ_do_not_flood_the_store():
    store = Counting()
    for rank in range(1_000):
        last = Exchange("job", rank, 1_000).post(store, "p", {"topic": {"long": f"{rank:50000}"}})
    assert store.sent < 1.2 * exchange.MOST_BYTES
    assert len(last["topic"]) > 10
    assert all([int(facts["long"])] == ranks for facts, ranks in last["topic"])


def test_points_that_other_ranks_never_reach_do_not_pile_up():
    store, first, late = HashStore(), Exchange("job", 0, 2), Exchange("job", 1, 2)
    for point in range(200):
        assert first.post(store, str(point), {"topic": {"x": 0}}) == {}
    assert store.num_keys() < 50
    assert late.post(store, "0", {"topic": {"x": 1}}) == {}
    assert late.post(store, "199", {"topic": {"x": 1}}) == {"topic": [({"x": 0}, [0]), ({"x": 1}, [1])]}
