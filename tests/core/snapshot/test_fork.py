"""A fork goes on as its original would, and leaves the original as it was."""

import pytest

from headrace.core.engine.decide import decide
from headrace.core.fork import fork
from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from tests.core.snapshot.likeness import likeness
from tests.core.snapshot.rarities import RARITIES
from tests.core.worlds.allocator import sample_log
from tests.core.worlds.features import SAMPLES

FORKS_PER_LOG = 6


def assert_forks(log, one_in):
    """One state is never forked. The other is forked again and again, and each fork goes on."""
    folded, forked, left_behind = ClusterState(), ClusterState(), []
    for offset, message in enumerate(log):
        assert fold(forked, offset, message.value) == fold(folded, offset, message.value)
        if offset % one_in == 0:
            left_behind.append((forked, likeness(forked)))
            forked = fork(forked)
            assert likeness(forked) == likeness(folded), offset
            assert decide(forked) == decide(folded), offset
    assert all(likeness(state) == then for state, then in left_behind)


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_fork_of_a_random_world(kind):
    log = sample_log(kind)

    assert_forks(log, len(log) // FORKS_PER_LOG)


@pytest.mark.parametrize("story", RARITIES)
def test_a_fork_of_what_random_worlds_seldom_have(story):
    assert_forks(story(), 1)
