"""Each everyday mistake is the first finding, with its layer and line, and the advised fix clears it."""

from fnmatch import fnmatchcase

import pytest
import torch

from tests.support import planted
from tests.support.gpu import matmul_s
from tests.support.planted import MISTAKES, advice_in, source_of, trained

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulation")]


def test_the_clean_job_gets_no_advice():
    """It is also what the fix of most mistakes leaves."""
    assert advice_in(trained(None)) == []


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_the_first_finding(name):
    if name == "changing string" and torch.__version__ < "2.11":
        pytest.skip("this torch does not tell the line of a guard")
    summary, mistake = trained(name), MISTAKES[name]
    advice = advice_in(summary)
    assert advice[0]["id"] == mistake.finding
    assert fnmatchcase(str(advice[0]["layer"]), str(mistake.layer))
    assert advice[0]["source"] == (mistake.line and source_of(mistake.line))
    savings = [finding["saves_s"] for finding in advice if finding["saves_s"] is not None]
    assert savings == sorted(savings, reverse=True)
    assert all(0 <= saves <= summary["step_time_s"] for saves in savings)


@pytest.mark.parametrize("name", planted.FIXED_APART)
def test_a_fix_that_leaves_another_job_than_the_clean_one_clears_its_finding(name):
    assert advice_in(trained(name, planted=False)) == []


def test_freezing_a_block_saves_its_backward():
    (finding,) = advice_in(trained("unused gradients"))
    weights = 12 * planted.WIDTH**2
    assert finding["saves_s"] == pytest.approx(matmul_s(4 * planted.BATCH * planted.LENGTH * weights), rel=0.05)
