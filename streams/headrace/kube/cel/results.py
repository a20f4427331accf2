"""Which selectors have been evaluated on which slices, and the objects that log their results."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

from headrace.kube.cel.evaluator import CelDevice, TooCostlyError, evaluate
from headrace.kube.objects.resource_claims import Expressions, short_hash
from headrace.kube.objects.validation import MAX_OBJECT_BYTES, quote
from headrace_schemas.dra import (
    Device,
    DeviceClass,
    DeviceTaintRule,
    ResourceClaim,
    ResourceSlice,
    SelectorResult,
    SelectorResults,
)
from headrace_schemas.objects import AnyObject, Kind

TURN_S = 0.2
# While the informer is busy, each call waits milliseconds for the interpreter's lock.
DEVICES_PER_CALL = 256
HASHES_PER_RESULT = 1_000
# Results that nothing uses are kept, since the next job may well have the same selectors.
MAX_SPARE_RESULTS = 10_000
MAX_SPARE_OBJECTS = 1_000


class Verdicts(NamedTuple):
    """Of one selector on one slice."""

    letters: str
    error: str | None = None


class Selector:
    def __init__(self, selector_id: str, expression: str) -> None:
        self.id, self.expression = selector_id, expression
        self.logged: dict[str, Verdicts] = {}
        self.new: dict[str, Verdicts] = {}
        """Like `logged` and `missing`, by the slices' content."""
        self.missing: dict[str, None] = {}
        self.spent_s = 0.0
        """On those that are new."""
        self._too_costly: str | None = None

    @property
    def turns(self) -> int:
        return int(self.spent_s / TURN_S)

    def evaluate(self, slices: Sequence[ResourceSlice]) -> dict[str, Verdicts]:
        """By content. It blocks, and may be called in another thread."""
        devices, began = [_seen(s, each) for s in slices for each in s.devices], time.monotonic()
        answers: Iterator[bool | str] = iter(())
        if not self._too_costly:
            try:
                answers = iter(evaluate(self.expression, devices))
            except TooCostlyError as error:
                self._too_costly = str(error)
        self.spent_s += time.monotonic() - began
        if self._too_costly:
            answers = repeat(self._too_costly)
        return {each.content: self._verdicts(each.devices, answers) for each in slices}

    def _verdicts(self, devices: Sequence[Device], answers: Iterator[bool | str]) -> Verdicts:
        # A device that is not understood is never allocated, and must not stop a pod either.
        own = [bool(next(answers)) if each.problem else next(answers) for each in devices]
        cause = next((each for each in own if isinstance(each, str)), None)
        letters = "".join("e" if isinstance(each, str) else "01"[each] for each in own)
        return Verdicts(letters, cause and f"{cause}, in {quote(self.expression)}")


def _seen(resource_slice: ResourceSlice, device: Device) -> CelDevice:
    tagged = (resource_slice.attributes or {}) | (device.attributes or {})
    return CelDevice(
        resource_slice.driver,
        {name: _untagged(value) for name, value in tagged.items() if value[0] != "v"},
        {name: value[2:] for name, value in tagged.items() if value[0] == "v"},
        {name: f"{each.value}m" for name, each in (device.capacity or {}).items()},
        bool(device.shareable),
    )


def _untagged(value: str) -> bool | int | str:
    tag, text = value[0], value[2:]
    return int(text) if tag == "i" else text == "true" if tag == "b" else text


def _selector_ids(item: AnyObject) -> set[str]:
    if isinstance(item, DeviceClass | DeviceTaintRule):
        return set(item.selectors)
    options = item.spec.requests if isinstance(item, ResourceClaim) else ()
    return {each for requests in options for request in requests for each in request.selectors}


class SelectorCache:
    """It is told of the objects, and knows what is left to evaluate."""

    def __init__(self, expressions: Expressions) -> None:
        self._expressions = expressions
        self._selectors: dict[str, Selector] = {}
        self._slices: dict[str, ResourceSlice] = {}
        """One of each content."""
        self._uses: defaultdict[Kind, dict[str, set[str]]] = defaultdict(dict)
        """By each object's key, its selector ids or its content."""
        self._users = Counter[str]()
        self._unfinished: dict[str, Selector] = {}
        self._current: Selector | None = None
        self._turn = self._spare_objects = 0

    def put(self, item: AnyObject) -> None:
        if isinstance(item, ResourceSlice):
            self._put_slice(item)
            return
        ids = _selector_ids(item)
        for each in sorted(ids):
            if each not in self._users:
                selector = self._selectors.setdefault(each, Selector(each, self._expressions[each]))
                selector.missing = dict.fromkeys(
                    c for c in self._slices if c not in selector.logged
                )
                self._unfinished[each] = selector
        self._use(item.collection, item.key, ids)

    def _put_slice(self, item: ResourceSlice) -> None:
        if item.content not in self._slices:
            self._slices[item.content] = item
            for each, selector in self._selectors.items():
                if each in self._users and item.content not in selector.logged:
                    selector.missing[item.content] = None
                    self._unfinished[each] = selector
        self._use(item.collection, item.key, {item.content})

    def remove(self, kind: Kind, key: str) -> None:
        self._use(kind, key, set())

    def keep_only(self, kind: Kind, keys: set[str]) -> None:
        for key in sorted(self._uses[kind].keys() - keys):
            self.remove(kind, key)

    def _use(self, kind: Kind, key: str, hashes: set[str]) -> None:
        self._users.update(hashes)
        for each in self._uses[kind].pop(key, ()):
            self._users[each] -= 1
            if not self._users[each]:
                del self._users[each]
                if self._slices.pop(each, None):
                    for selector in self._unfinished.values():
                        selector.missing.pop(each, None)
                if dropped := self._unfinished.pop(each, None):
                    dropped.missing = {}
        if hashes:
            self._uses[kind][key] = hashes

    @property
    def is_complete(self) -> bool:
        """Whether every result has been taken."""
        return not self._unfinished

    def next_call(self) -> tuple[Selector, list[ResourceSlice]] | None:
        """The selector that has had the fewest turns goes on, so a slow one delays only itself."""
        selector = self._current
        if not (selector and selector.missing and selector.turns == self._turn):
            waiting = (each for each in self._unfinished.values() if each.missing)
            selector = min(waiting, key=lambda each: (each.turns, len(each.missing)), default=None)
        if selector is None:
            return None
        self._current, self._turn = selector, selector.turns
        slices, devices = [], 0
        for content in selector.missing:
            slices.append(self._slices[content])
            if (devices := devices + len(slices[-1].devices)) >= DEVICES_PER_CALL:
                break
        return selector, slices

    def note(self, selector: Selector, verdicts: dict[str, Verdicts]) -> None:
        selector.new |= verdicts
        for content in verdicts:
            selector.missing.pop(content, None)

    def take_new(self) -> list[SelectorResults]:
        """A selector's results come all at once. With only some, its pods might evict in vain."""
        done = [each for each in self._unfinished.values() if not each.missing]
        first_time = [each for each in done if not each.logged]
        objects = list(_objects({each.id: each.new for each in done}, first_time))
        for selector in done:
            del self._unfinished[selector.id]
            selector.logged |= selector.new
            selector.new, selector.spent_s = {}, 0
        self._spare_objects += len(objects)
        return objects

    @property
    def is_cluttered(self) -> bool:
        used = len(self._slices) * (len(self._users) - len(self._slices))
        kept = sum(len(each.logged) + 1 for each in self._selectors.values())
        return kept > 2 * used + MAX_SPARE_RESULTS or self._spare_objects > MAX_SPARE_OBJECTS

    def take_all(self) -> list[SelectorResults]:
        """To replace all that were taken before. What nothing uses is forgotten."""
        self._selectors = {k: each for k, each in self._selectors.items() if k in self._users}
        for each in self._expressions.keys() - self._selectors.keys():
            del self._expressions[each]
        selectors = self._selectors.values()
        for selector in selectors:
            selector.logged = {c: v for c, v in selector.logged.items() if c in self._slices}
        self._spare_objects = 0
        results = {each.id: each.logged for each in selectors}
        return list(_objects(results, selectors))


def _objects(
    results: Mapping[str, Mapping[str, Verdicts]], introduced: Iterable[Selector]
) -> Iterator[SelectorResults]:
    page: list[SelectorResult] = []
    texts: dict[str, str] = {}
    size = 0
    parts: list[Selector | SelectorResult] = [*introduced, *_rectangles(results)]
    for part in parts:
        if isinstance(part, Selector):
            texts[part.id] = part.expression
            size += len(ascii(part.expression))
        else:
            page.append(part)
            size += len(part.encode())
        if size > MAX_OBJECT_BYTES // 2:
            yield _named(page, texts)
            page, texts, size = [], {}, 0
    if page or texts:
        yield _named(page, texts)


def _rectangles(results: Mapping[str, Mapping[str, Verdicts]]) -> Iterator[SelectorResult]:
    selectors: dict[tuple[Verdicts, tuple[str, ...]], list[str]] = {}
    for selector_id, by_content in results.items():
        contents: dict[Verdicts, list[str]] = {}
        for content, verdicts in by_content.items():
            contents.setdefault(verdicts, []).append(content)
        for verdicts, alike in contents.items():
            for some in _chunks(alike):
                selectors.setdefault((verdicts, some), []).append(selector_id)
    for ((letters, error), some), ids in selectors.items():
        for chunk in _chunks(ids):
            yield SelectorResult(selectors=chunk, contents=some, verdicts=letters, error=error)


def _chunks(hashes: list[str]) -> Iterator[tuple[str, ...]]:
    starts = range(0, len(hashes), HASHES_PER_RESULT)
    return (tuple(hashes[start : start + HASHES_PER_RESULT]) for start in starts)


def _named(results: list[SelectorResult], texts: dict[str, str]) -> SelectorResults:
    made = SelectorResults(name="", uid="", results=tuple(results), expressions=texts or None)
    return made.model_copy(update=dict.fromkeys(("name", "uid"), short_hash(made.encode())))


def selector_results(
    objects: Iterable[AnyObject], expressions: Expressions
) -> list[SelectorResults]:
    """Evaluate the expressions on the slices among these objects, which may be of several ages."""
    cache = SelectorCache(expressions)
    cache.put(DeviceClass(name="", uid="", selectors=tuple(expressions)))
    for item in objects:
        if isinstance(item, ResourceSlice):
            cache.put(item.model_copy(update={"name": item.content}))
    while call := cache.next_call():
        selector, slices = call
        cache.note(selector, selector.evaluate(slices))
    return cache.take_new()
