"""The child process that evaluates selectors: a line of JSON in, and one out.

The evaluator stops after 10,000 iterations, but has no limit on cost: a short expression can
build gigabytes of text, and holds the interpreter's lock meanwhile. So the kernel limits it.
"""

import json
import re
import resource
import signal
import sys
import warnings
from functools import cache, lru_cache
from typing import Any

from cel_expr_python import cel

from headrace.kube.cel.library import FUNCTIONS, quantity, semver

MAX_MEMORY_BYTES = 256 * 2**20
CACHED_PROGRAMS = 256
MAX_ERROR_CHARS = 200

_EXTENSIONS = ("bindings", "lists", "optional", "sets", "strings", "two-var-comprehensions")
_SIGNATURE = re.compile(r"(?:(?P<target>\w+)\.)?(?P<name>\w+)\((?P<others>.*)\) (?P<result>\w+)")
_MISSING_KEY = re.compile(r'Key not found in map : "(.*)"')
_STATUS_CODES = re.compile(r"^(?:[A-Z_]+: )+(?:<input>:)?| \[[A-Z_]+\]$")


def _type(name: str) -> cel.Type:
    found: cel.Type = getattr(cel.Type, name.upper())
    return found


def _declarations() -> list[cel.FunctionDecl]:
    by_name: dict[str, list[cel.Overload]] = {}
    for signature, function in FUNCTIONS.items():
        parts = _SIGNATURE.fullmatch(signature)
        assert parts is not None
        types = [_type(each) for each in (parts["target"], *parts["others"].split(",")) if each]
        result, is_member = _type(parts["result"]), bool(parts["target"])
        overload = cel.Overload(signature, result, types, is_member, function)
        by_name.setdefault(parts["name"], []).append(overload)
    return [cel.FunctionDecl(name, overloads) for name, overloads in by_name.items()]


@cache
def _environment() -> cel.Env:
    config = json.dumps({"extensions": [{"name": name} for name in _EXTENSIONS]})
    return cel.NewEnv(
        config=cel.NewEnvConfigFromYaml(config),
        variables={"device": cel.Type.DYN},
        extensions=[cel.CelExtension("kubernetes", _declarations())],
    )


@lru_cache(maxsize=CACHED_PROGRAMS)
def _compiled(expression: str) -> cel.Expression:
    # The API server has checked the types, by laxer rules: it lets 1 be compared with 1.5.
    return _environment().compile(expression, disable_check=True)


def _by_domain(values: dict[str, Any], driver: str) -> dict[str, dict[str, Any]]:
    domains: dict[str, dict[str, Any]] = {}
    for qualified, value in values.items():
        domain, _, name = qualified.rpartition("/")
        domains.setdefault(domain or driver, {})[name] = value
    return domains


def _variable(device: dict[str, Any]) -> dict[str, Any]:
    versions = {name: semver(text) for name, text in device["versions"].items()}
    capacity = {name: quantity(text) for name, text in device["capacity"].items()}
    return {
        "driver": device["driver"],
        "attributes": _by_domain(device["attributes"] | versions, device["driver"]),
        "capacity": _by_domain(capacity, device["driver"]),
        "allowMultipleAllocations": device["allow_multiple_allocations"],
    }


def _matches(program: cel.Expression, device: dict[str, Any]) -> bool | str:
    variable, added = _variable(device), set()
    while (result := program.eval(data={"device": variable})).type() == cel.Type.ERROR:
        # Looking up an unknown domain gives an empty map, though `in` does not find it.
        missing = _MISSING_KEY.search(result.value())
        if missing is None or missing[1] in added:
            return f"no such key: {missing[1]}" if missing else str(result.value())
        added.add(missing[1])
        for domains in (variable["attributes"], variable["capacity"]):
            domains.setdefault(missing[1], {})
    if result.type() != cel.Type.BOOL:
        return f"its result is of type {result.type().name().lower()}, and not a bool"
    return bool(result.value())


def _answer(expression: str, device: dict[str, Any]) -> bool | str:
    try:
        answer = _matches(_compiled(expression), device)
    except (RuntimeError, ValueError) as error:
        answer = str(error)
    if isinstance(answer, bool):
        return answer
    return _STATUS_CODES.sub("", answer.partition("\n")[0])[:MAX_ERROR_CHARS]


def main() -> None:
    # The parent ends us by closing our input.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Python warns of the patterns that it reads otherwise than Go does.
    warnings.simplefilter("error", FutureWarning)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # macOS refuses this limit.
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    _compiled("true").eval()
    print("ready", flush=True)
    for line in sys.stdin:
        expression, devices, limit_s = json.loads(line)
        # It counts CPU time, so a busy machine fails no selector. Its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        answers = [_answer(expression, device) for device in devices]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answers), flush=True)


if __name__ == "__main__":
    main()
