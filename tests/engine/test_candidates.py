"""The derived tensors that are offered as one tensor's partner."""

import numpy as np
import pytest

from nodewise.engine.arrays.device import CPU
from nodewise.engine.ir.graph import Graph, Node
from nodewise.engine.ops.traits import BLOCKED_DOMAIN
from nodewise.engine.pairs.candidates import NEAREST, Candidates
from nodewise.engine.pairs.derived import Derived
from nodewise.engine.runtimes.trace import Trace

DECIBELS = 40.0  # Norms within a hundredth.
UNIT = np.full((1, 4, 1, 1), 0.5)


def chain(arrays, domain=""):
    """t0 is the input, and each further tensor is computed from the one before."""
    nodes = [Node(f"n{i}", "Conv", (f"t{i}",), (f"t{i + 1}",), domain=domain) for i in range(len(arrays))]
    trace = Trace(CPU, {f"t{i}": array for i, array in enumerate([UNIT, *arrays])}, {})
    return Candidates(Derived(Graph(tuple(nodes), (), (), {}), trace, ["t0"]))


def crowd(count):
    """The norms rise along the chain, from 1 to 1.005."""
    return chain([UNIT * norm for norm in np.linspace(1, 1.005, count)])


def like(candidates, array, taken=(), starts=()):
    return candidates.like(CPU.upload(array), DECIBELS, taken, starts)


def test_only_free_tensors_of_the_same_size_kind_and_energy_are_offered():
    others = [UNIT * 1.02, UNIT * 0.98, np.ones(1), np.int8([1, 0, 0, 0])]
    candidates = chain([UNIT * 1.009, UNIT, UNIT.reshape(2, 2) * -0.991, *others])
    assert like(candidates, UNIT, taken={"t2"}) == ["t1", "t3"]


@pytest.mark.parametrize("value", [0, np.inf, np.nan])
@pytest.mark.parametrize(("count", "offered"), [(2, 2), (200, NEAREST)])
def test_a_tensor_with_no_energy_or_no_finite_one_is_offered_its_like(value, count, offered):
    odd = np.full_like(UNIT, value)
    found = like(chain([UNIT, *[odd] * count]), odd)
    assert len(found) == offered
    assert "t1" not in found


@pytest.mark.parametrize(("domain", "offered"), [(BLOCKED_DOMAIN, ["t1"]), ("", [])])
def test_padded_channels_may_hold_any_values_in_a_blocked_layout(domain, offered):
    assert like(chain([np.full((1, 8, 1, 1), 100.0), np.ones((1, 9, 1, 1))], domain), UNIT) == offered


@pytest.mark.parametrize("count", [40, 400, 4000])
def test_a_crowd_gives_few_candidates_and_among_them_the_one_of_equal_energy(count):
    found = like(crowd(count), UNIT * np.linspace(1, 1.005, count)[30], starts=["t0"])
    assert "t31" in found
    assert len(found) <= 2 * NEAREST


def test_a_crowd_gives_the_tensors_just_behind_each_region_s_own_starts():
    candidates = crowd(1000)
    for start in (0, 500, 500, 0):
        found = like(candidates, UNIT * 0.999, taken={f"t{start + 1}"}, starts=[f"t{start}"])
        assert found == [f"t{start + 2 + i}" for i in range(NEAREST)]
