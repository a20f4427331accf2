import pytest

from headrace.core.engine.preemption.candidates import Candidates


@pytest.fixture
def offered(monkeypatch):
    """Every victim unit that any search has drawn."""
    units, take = [], Candidates._take

    def counting(self, leaf):
        units.append(take(self, leaf))
        return units[-1]

    monkeypatch.setattr(Candidates, "_take", counting)
    return units
