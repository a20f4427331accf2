import pytest

from headrace.kube.api import ApiError
from headrace.pipeline.binder.status_updater import MAX_SERVER_ERRORS, write_with_retries

AWAY, FORBIDDEN = ApiError("no answer"), ApiError("forbidden", 403)
CLOSING = ApiError("forbidden", 403, {"causes": [{"reason": "NamespaceTerminating"}]})


@pytest.mark.parametrize(
    ("errors", "attempts"),
    [
        ([AWAY] * 20 + [FORBIDDEN] * 3, 24),
        ([FORBIDDEN] * 20, MAX_SERVER_ERRORS),
        ([ApiError("a webhook failed", 500)] * 20, MAX_SERVER_ERRORS),
        ([CLOSING] * 20, 1),
        ([ApiError("invalid", 422)] * 20, 1),
    ],
    ids=["a restart", "a lasting ban", "server errors", "a closing namespace", "a refusal"],
)
async def test_news_outlasts_a_restart_and_jams_nothing(errors, attempts, monkeypatch):
    monkeypatch.setattr("headrace.backoff.random.uniform", lambda *_: 0)
    left = [*errors, None]

    async def write():
        if error := left.pop(0):
            raise error

    await write_with_retries(write, "Pod default/train")

    assert len(errors) + 1 - len(left) == attempts
