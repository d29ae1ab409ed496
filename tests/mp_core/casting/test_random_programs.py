"""The first seeds of the searches in `tests/fuzz`. `.ci/run` gives the slow ones a minute of their own."""

import pytest

from mp_core.casting import choices, products
from tests.fuzz import mutants, programs
from tests.support.slow import slow_except


@pytest.mark.parametrize("seed", slow_except(range(10), 0))
def test_a_random_program_matches_the_plain_interpreter(seed):
    programs.check(seed)


@pytest.mark.parametrize("first", slow_except(range(0, 100, 10), 0))
def test_fusion_does_not_change_a_mutated_pattern(first):
    """Most mutants are not fused, so this goes on to the first that is."""
    assert any(map(mutants.check, range(first, first + 10)))


@pytest.mark.slow
def test_the_search_finds_a_kept_maximum_that_is_compared_with_a_recomputed_value(monkeypatch):
    programs.check(48)
    monkeypatch.setattr(choices, "kept_by", lambda *_: choices.Kept())
    monkeypatch.setattr(products, "as_stored", lambda value: value)
    with pytest.raises(AssertionError, match=r"max.*\nerrors"):
        programs.check(48)
