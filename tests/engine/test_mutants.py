"""The first seeds of the mutation test. `python -m tests.mutation --only SEED --save DIR` writes one out."""

import pytest

from tests.mutation.mutants import KINDS, PRECISIONS, class_of, draw_mutant
from tests.mutation.scoring import score

# Rare kinds: NaNs that hide a partner, merged quantisers, weights rounded to float16, small biases, float16 bodies.
RARE = (730, 1612, 1308, 1114, 1138, 1342, 1595)
SEEDS = (*range(152), *RARE)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_faithful_copies_pass_and_spoilt_ones_do_not(precision, kind):
    results = [score(seed) for seed in SEEDS if class_of(seed) == (precision, kind)]
    if misses := [str(result) for result in results if result.miss]:
        pytest.fail("\n".join(misses), pytrace=False)


@pytest.mark.parametrize("seed", range(8))
def test_a_mutant_follows_from_its_seed(seed):
    first, second = draw_mutant(seed), draw_mutant(seed)
    assert (first.original, first.model, first.description) == (second.original, second.model, second.description)
