import math

import pytest

from workbench.experiments.shrink.search import Search


def halved_from(number):
    search = Search(number, abs, lambda _: True, math.inf, lambda _: None)
    assert search.run([lambda x: [x // 2]])
    return search


@pytest.mark.parametrize(
    ("good", "seconds", "best"),
    [({16, 4}, 60, 4), ({16, 0}, 60, 0), (set(), 60, 0), ({16, 4}, -1, 0)],
    ids=["latest good", "already good", "none good", "no time"],
)
def test_a_retreat_gives_up_progress_only_for_a_good_case(good, seconds, best):
    search = halved_from(16)
    search.retreat(good.__contains__, seconds)
    assert search.best == best
