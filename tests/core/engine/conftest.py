import pytest

from headrace.core.engine.preemption.candidate_nodes import _Order


@pytest.fixture
def offered(monkeypatch):
    """Every victim unit that any search has drawn."""
    units, take = [], _Order._take

    def counting(self, leaf):
        units.append(take(self, leaf))
        return units[-1]

    monkeypatch.setattr(_Order, "_take", counting)
    return units
