import pytest


@pytest.fixture
def lax_fold(monkeypatch):
    """A fold whose recheck lets everything through."""
    monkeypatch.setattr("headrace.core.ledger.decisions.recheck", lambda *_: True)


@pytest.fixture(params=["the fold refuses it", "the fold is wrong too"])
def any_fold(request):
    if request.param == "the fold is wrong too":
        request.getfixturevalue("lax_fold")
