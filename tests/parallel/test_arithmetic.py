"""Layouts with no group: the arithmetic against a plain table of coordinates, and the errors."""

import pickle
import time
from itertools import product
from math import prod

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_distinit import Layout
from lightning_distinit.parallel.crossing import needless_crossing
from lightning_distinit.parallel.grid import read_axes

SIZES = st.lists(st.integers(1, 4), min_size=1, max_size=5)


def named(sizes):
    return dict(zip("abcde", sizes, strict=False))


def test_the_first_axis_is_outermost():
    layouts = [Layout({"pipe": 2, "data": -1}, world_size=4, rank=rank) for rank in range(4)]
    assert [layout.ranks("data") for layout in layouts] == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert [layout.ranks("pipe") for layout in layouts] == [[0, 2], [1, 3], [0, 2], [1, 3]]
    assert repr(layouts[1]) == "<Layout {'pipe': 2, 'data': 2}, rank 1 of 4>"


@given(SIZES, st.data())
def test_every_answer_matches_a_table_of_coordinates(sizes, data):
    shape = named(sizes)
    table = [named(point) for point in product(*map(range, sizes))]
    rank = data.draw(st.integers(0, len(table) - 1))
    names = data.draw(st.lists(st.sampled_from(list(shape)), min_size=1, unique=True))
    layout = Layout(shape | {data.draw(st.sampled_from(list(shape))): -1}, world_size=len(table), rank=rank)

    def agreeing_on(axes):
        return [other for other, point in enumerate(table) if all(point[a] == table[rank][a] for a in axes)]

    along = agreeing_on(set(shape) - set(names))
    assert list(layout.shape.items()) == list(shape.items())
    assert layout.ranks(*names) == along
    assert layout.orthogonal_ranks(*names) == agreeing_on(names)
    assert (layout.size(*names), layout.coordinate(*names)) == (len(along), along.index(rank))
    assert {axis: layout.coordinate(axis) for axis in shape} == table[rank]

    pipeline, line = layout.pipeline(names[0]), layout.ranks(names[0])
    assert [*pipeline.before, rank, *pipeline.after] == line
    assert [None, *line, None][pipeline.stage : pipeline.stage + 3] == [
        pipeline.previous,
        rank,
        pipeline.next,
    ]


@given(SIZES, st.data())
def test_a_split_is_one_axis_outside_and_its_parts_inside(sizes, data):
    world = {"world_size": 6 * prod(sizes), "rank": data.draw(st.integers(0, 6 * prod(sizes) - 1))}
    nested = Layout({"x": 2, "outer": {"model": named(sizes), "y": -1}}, **world)
    whole, flat = (
        Layout({"x": 2, "model": -1, "y": 3}, **world),
        Layout({"x": 2, **named(sizes), "y": 3}, **world),
    )
    assert nested.shape == flat.shape
    assert nested.pipeline("model") == whole.pipeline("model")
    assert nested.ranks("outer") == whole.ranks("model", "y") == flat.orthogonal_ranks("x")


@given(SIZES, st.data())
def test_the_same_ranks_have_one_short_form(sizes, data):
    """Process groups are cached by this form, so different layouts must agree on it."""
    grid, rank = read_axes(named(sizes)), data.draw(st.integers(0, prod(sizes) - 1))
    subsets = [
        grid.axes([a for a, on in zip(grid.sizes, flags, strict=True) if on])
        for flags in product((0, 1), repeat=len(sizes))
    ]
    forms = {(tuple(grid.ranks(rank, axes)), grid.steps(rank, axes)) for axes in subsets}
    assert len(forms) == len({ranks for ranks, _ in forms}) == len({form for _, form in forms})
    assert grid.steps(rank, grid.sizes) == read_axes({"all": prod(sizes)}).steps(0, ["all"])


def test_100_000_ranks_take_no_time():
    start = time.process_time()
    layout = Layout({"pipe": 10, "data": -1, "tensor": numpy.int64(8)}, world_size=100_000, rank=99_999)
    assert layout.ranks("pipe", "data", "tensor") == list(range(100_000))
    assert layout.orthogonal_ranks("tensor") == list(range(7, 100_000, 8))
    assert layout.pipeline().previous == 89_999
    assert Layout({"data": -1, "tensor": 8}, world_size=8 * 10**15, rank=9).ranks("tensor")[0] == 8
    assert needless_crossing(read_axes(layout.shape), [str(rank // 8) for rank in range(100_000)]) is None
    assert time.process_time() - start < 1


def test_a_layout_follows_the_launch(monkeypatch):
    layout = pickle.loads(pickle.dumps(Layout({"data": -1})))
    assert layout.ranks("data") == [0]
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (layout.ranks("data"), layout.coordinate("data")) == ([0, 1, 2, 3], 2)
    with pytest.raises(RuntimeError, match=r"rank 2 of 4 has none. Call lightning_distinit.init\(\) first"):
        layout.group("data")


@pytest.mark.parametrize(
    ("axes", "world", "message"),
    [
        ({"a": 3, "b": 2, "c": -1}, {}, r"make 6 \(a=3 x b=2\), which doesn't divide the world's 8 ranks"),
        ({"a": 2, "b": 2}, {}, r"needs 4 ranks \(a=2 x b=2\), but the world has 8 ranks"),
        ({"a": -1, "b": {"c": -1}}, {}, "'a' and 'c' have the size -1"),
        ({"a": {"a": 8}}, {}, "two axes named 'a'"),
        ({"a": 0}, {}, "'a' has the size 0"),
        ({"a": -2}, {}, "'a' has the size -2"),
        ({"a": 8.0}, {}, "'a' has the size 8.0"),
        ({"a": True, "b": 8}, {}, "'a' has the size True"),
        ({"a": {}}, {}, "The axis 'a' is {}"),
        ({0: 8}, {}, "An axis is named 0"),
        ({}, {}, "axes is {}"),
        ([2, 4], {}, r"axes is \[2, 4\]"),
        ({"a": -1}, {"world_size": 0}, "world_size=0 is no size"),
        ({"a": -1}, {"world_size": "8"}, "world_size='8' is no size"),
        ({"a": -1}, {"rank": 8}, "rank=8 is not a rank of a world of 8. Pass an integer from 0 to 7"),
    ],
)
def test_a_bad_layout_is_refused(axes, world, message):
    with pytest.raises(ValueError, match=message):
        Layout(axes, **{"world_size": 8, **world})


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["pipe"], "no axis 'pipe'. Pass any of 'data', 'tensor', 'model'"),
        ([["data"]], r"no axis \['data'\]"),
        (["data", "data"], "both cover 'data'"),
        (["model", "tensor"], "'model' and 'tensor' both cover 'tensor'"),
    ],
)
def test_a_bad_name_is_refused(names, message):
    layout = Layout({"data": -1, "model": {"tensor": 2}}, world_size=4)
    for method in (layout.size, layout.coordinate, layout.ranks, layout.group, layout.orthogonal_group):
        with pytest.raises(ValueError, match=message):
            method(*names)


@pytest.mark.parametrize(
    ("axes", "nodes", "message"),
    [
        ({"data": 4, "tensor": 2}, "aaaabbbb", None),
        ({"pipe": 2, "data": 4}, "aabbccdd", None),
        ({"data": 6, "tensor": 1}, "aaaabc", None),
        ({"data": 4, "tensor": 2}, "aabbaabb", None),
        (
            {"data": 4, "tensor": 2, "unused": 1},
            "abababab",
            "'tensor' has 2 ranks, which would fit on 1 node,",
        ),
        (
            {"pipe": 2, "data": 4},
            "abcdabcd",
            "on 4 nodes, so its traffic crosses the network needlessly. Give",
        ),
        ({"data": 4, "tensor": 3}, "aaaabbbbcccc", "ranks 3-5 are on 2 nodes"),
        ({"data": 4, "tensor": 3}, "aaaabbbbcccc", "Choose a size that divides the ranks per node (4)"),
    ],
)
def test_only_a_needless_crossing_of_nodes_gets_a_warning(axes, nodes, message):
    warning = needless_crossing(read_axes(axes), nodes)
    assert warning is None if message is None else message in warning
