"""The options that make up a `Policy`."""

import pytest

from headrace_schemas import NEVER, Policy
from tests.cli.inputs import EXAMPLE, write

SETTINGS = {
    "policy": "spread",
    "scheduler-name": "other",
    "stale-gang-grace": "never",
    "starvation-after": "1h30m",
    "max-moved-jobs": "3",
    "saturation-multiplier": "1.005",
    "reclaim-min-runtime-from": "queue",
    "usage-window": "7d",
    "usage-half-life": "90s",
    "usage-weight": "0.5",
    "hami-scoring": "classic",
    "hami-card-policy": "binpack",
}
CHANGED = Policy(
    placement="spread",
    scheduler_names=("other",),
    evictions=False,
    stale_gang_grace_ms=NEVER,
    starvation_ms=5_400_000,
    max_moved_jobs=3,
    saturation_multiplier_milli=1005,
    reclaim_min_runtime_from="queue",
    usage_window_ms=604_800_000,
    usage_half_life_ms=90_000,
    usage_weight_milli=500,
    hami_scoring="classic",
    hami_card_order="binpack",
)


@pytest.fixture
def policy_of_run(headrace, monkeypatch):
    started = []

    async def start(settings):
        started.append(settings.policy)

    monkeypatch.setattr("headrace.pipeline.runner.run_until_signalled", start)
    monkeypatch.setattr("structlog.configure", lambda **_: None)

    def run(*arguments):
        result = headrace("run", "--log", "log.db", *arguments)
        assert (result.status, result.err) == (0, "")
        return started.pop()

    return run


def test_never_for_each_duration(policy_of_run):
    flags = ("stale-gang-grace", "starvation-after", "usage-window", "usage-half-life")

    policy = policy_of_run(*(f"--{flag}=never" for flag in flags))

    assert policy == Policy(placement="auto", stale_gang_grace_ms=NEVER, starvation_ms=NEVER)


def test_defaults_are_the_policys_own(policy_of_run):
    assert policy_of_run() == Policy(placement="auto")


def test_a_shadow_follows_the_default_scheduler_unless_told_otherwise(policy_of_run):
    assert policy_of_run("--shadow").scheduler_names == ("default-scheduler",)
    assert policy_of_run("--shadow", "--scheduler-name=headrace").scheduler_names == ("headrace",)


def test_a_shadow_takes_no_roles(headrace):
    assert "--role" in headrace("run", "--log=log.db", "--shadow", "--role=binder").refusal


def test_what_if_changes_the_fields_that_are_given_and_no_others(headrace, demo_log):
    def changes(*flags):
        return headrace("what-if", "--log", demo_log, "--json", *flags).json["changes"]

    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    every = [f"set {field} to {value}" for field, value in CHANGED if field != "scheduler_names"]

    assert changes("--no-evictions", *flags) == every
    assert changes("--policy=binpack") == ["set placement to binpack"]
    assert changes("--usage-window=never") == ["set usage_window_ms to None"]


def test_every_field_has_a_flag_a_key_and_a_variable(policy_of_run, monkeypatch):
    assert all(value != getattr(Policy(), field) for field, value in CHANGED)
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    settings = SETTINGS | {"evictions": "false"}
    config = write("c.yaml", "\n".join(f"{name}: {value}" for name, value in settings.items()))

    assert policy_of_run("--no-evictions", *flags) == CHANGED
    assert policy_of_run("--config", config) == CHANGED
    for name, value in settings.items():
        monkeypatch.setenv("HEADRACE_" + name.upper().replace("-", "_"), value)
    assert policy_of_run() == CHANGED
    assert policy_of_run("--evictions").evictions


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0", 0), ("5m", 300), ("1h 30m", 5400), (".5d", 43_200), ("1d1s", 86_401), ("1w", 604_800)],
)
def test_durations(policy_of_run, text, seconds):
    assert policy_of_run("--stale-gang-grace", text).stale_gang_grace_ms == seconds * 1000


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        *(
            ("--starvation-after", text, "7d or never")
            for text in ("60", "-1s", "1.2.3d", "1 5m", "")
        ),
        ("--usage-window", "59s", "at least 1m"),
        ("--usage-half-life", "0", "at least 1ms"),
        ("--saturation-multiplier", "0.9", "at least 1"),
        ("--usage-weight", "-1", "at least 0"),
        *(("--usage-weight", text, "not a number") for text in ("nan", "1,5", "1e99", "0.0001")),
        ("--max-moved-jobs", "-1", "equal to 0"),
        ("--reclaim-min-runtime-from", "root", "lca"),
    ],
)
def test_bad_value(headrace, flag, value, cause):
    refusal = headrace("plan", EXAMPLE, flag, value).refusal

    assert flag in refusal
    assert cause in refusal


def test_usage_settings_without_a_window_get_a_warning(headrace):
    result = headrace("plan", EXAMPLE, "--usage-half-life", "1d")

    assert (result.status, "without --usage-window" in result.err) == (0, True)
