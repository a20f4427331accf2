"""Each file in stories/ is commands, and after each `----` where every pod then stands.

HEADRACE_TEST_REWRITE=1 writes the results into the files. Read the diff before you keep it.
"""

import os
import re
from copy import deepcopy
from itertools import count, groupby
from pathlib import Path

import pytest
import yaml

from headrace.clock import timestamp
from headrace.core.engine.decide import decide
from headrace.core.engine.withdrawn_commands import Withdrawals
from headrace.core.next_job_status import next_job_statuses
from headrace.core.reservation_status import reservation_statuses
from headrace.kube.device_plugins.nvidia import PRODUCT_LABEL
from headrace_schemas import EventBatch, EvictionFailed, WatchLost, WatchResumed, decode_record
from testbed import manifests, sharing
from tests.core.engine.world import World, as_if_large, owner
from tests.core.fold.stories import append

STORIES = Path(__file__).parent / "stories"
RESULT = "----\n"
GRACE_S = 30


class Commands:
    """A command's words are these methods' arguments. `key=value` has a value in YAML.

    Any other key is a field of the object's `spec`. A name that exists replaces that object.
    An indented line continues the one above.
    """

    def __init__(self):
        self.reset()

    def reset(self, **policy):
        """Begin again with an empty cluster, under these settings."""
        self._world, self._priorities, self._shown = World(**policy), {}, []

    # Objects. Each is younger than those before it.

    def node(self, *names, gpus, cpu=96, model=None, resources=None, **spec):
        spec |= {"labels": {PRODUCT_LABEL: model}} if model else {}
        made = [manifests.node(name, gpus, str(cpu), **spec) for name in names]
        for each in made:
            each["status"]["allocatable"] |= resources or {}
        self._world.add(*made)

    def racks(self, **gpus):
        """Nodes in the Topology `dc`. One named a1x is in zone a, rack 1."""
        for name, amount in gpus.items():
            self.node(name, gpus=amount, labels={"zone": name[0], "rack": name[1]})
        self.topology("dc", "zone", "rack")

    def topology(self, name, *levels):
        self._world.add(sharing.topology(name, *levels))

    def queue(self, name, cpu=None, memory=None, **spec):
        """`quota`, `limit` and `weight` are for GPUs. The rest is unlimited unless it is given."""
        made = sharing.queue(name, **spec)
        for resource, allowance in (("cpu", cpu), ("memory", memory)):
            made["spec"]["resources"][resource] |= allowance or {}
        self._world.add(made)

    def policy(self, name, **spec):
        self._world.add(sharing.queue_policy(name, **spec))

    def namespace(self, name, **labels):
        metadata = {"name": name, "labels": labels}
        self._world.add({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    def priority_class(self, name, value, **fields):
        self._world.add(sharing.priority_class(name, value) | fields)

    def budget(self, name, app, status=None, **spec):
        """A PodDisruptionBudget for the pods with this `app` label."""
        made = sharing.disruption_budget(name, {"app": app}, **spec)
        self._world.add(made | {"status": status} if status else made)

    def reservation(self, name, start, end, **spec):
        """Its times are in seconds from now."""
        self._world.add(sharing.reservation(name, self._in(start), self._in(end), **spec))

    def next_job(self, name, job):
        self._world.add(sharing.next_job(name, f"default/{job}"))

    def pod(self, name, **options):
        """One with no PodGroup. See `_pod` for the options."""
        self._world.add(self._pod(name, **options))

    def job(
        self,
        name,
        queue=None,
        minimum=1,
        priority=50,
        started=None,
        required=None,
        preferred=None,
        group=None,
        **pods,
    ):
        """A PodGroup and its `pods`.

        `started` is in seconds from now, `required` and `preferred` are levels of the Topology
        `dc`, and `group` has any other fields of its spec.
        """
        self._priorities[name], spec = priority, dict(group or {})
        if required or preferred:
            levels = {"requiredTopologyLevel": required, "preferredTopologyLevel": preferred}
            spec["topologyConstraint"] = {"topology": "dc"} | {k: v for k, v in levels.items() if v}
        made = self._world.job(name, queue, minimum=minimum, priority=priority, **spec)
        if started is not None:
            mark = {"kai.scheduler/last-start-timestamp": self._in(started)}
            self._world.add(made | {"metadata": made["metadata"] | {"annotations": mark}})
        self.pods(name, **pods)

    def pods(self, job, on="", leaving="", pending=0, subgroup=None, **options):
        """More pods of a StatefulSet's job. `on=n1*2,n2` runs three, and `leaving` is alike."""
        options = {"priority": self._priorities[job], "owned_by": f"StatefulSet/{job}"} | options
        names = (name for i in count() if (name := f"{job}-{i}") not in self._world.pods)
        places = [{"on": node} for node in _expand(on)] + [
            {"leaving": node} for node in _expand(leaving)
        ]
        made = [self._pod(next(names), **place, **options) for place in places + [{}] * pending]
        self._world.add(*(sharing.member(each, job, subgroup) for each in made))

    def _pod(
        self,
        name,
        on=None,
        leaving=None,
        phase="Running",
        cpu=1,
        app=None,
        avoids=None,
        owned_by=None,
        annotations=None,
        limit=None,
        ran=None,
        nominated=None,
        model=None,
        resources=None,
        **spec,
    ):
        """`avoids=APP/LABEL` is anti-affinity, and `owned_by` is `[API_VERSION/]KIND/NAME`.

        `limit` is its annotated time limit, and a running pod `ran` for so many seconds so far.
        """
        spec |= {"nodeSelector": {PRODUCT_LABEL: model}} if model else {}
        made = manifests.pod(name, cpu=str(cpu), **spec)
        made["spec"]["containers"][0]["resources"]["requests"] |= resources or {}
        metadata = made["metadata"]
        metadata["annotations"] = dict(annotations or {})
        if limit:
            metadata["annotations"]["headrace.io/time-limit"] = limit
        if app:
            metadata["labels"]["app"] = app
        if owned_by:
            *version, kind, controller = owned_by.split("/")
            metadata["ownerReferences"] = [owner(kind, controller, "/".join(version) or "apps/v1")]
        if avoids:
            other, _, label = avoids.partition("/")
            term = {"labelSelector": {"matchLabels": {"app": other}}, "topologyKey": label}
            required = {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
            made["spec"]["affinity"] = {"podAntiAffinity": required}
        if on or leaving:
            made["spec"]["nodeName"], made["status"] = on or leaving, {"phase": phase}
        if ran is not None:
            made["status"]["startTime"] = self._in(-ran)
        if nominated:
            made.setdefault("status", {})["nominatedNodeName"] = nominated
        if leaving:
            metadata["deletionTimestamp"] = self._in(0)
        return made

    # What happens to them.

    def terminate(self, name, clock=0):
        """It is deleted with 30 s of grace, by an API server whose `clock` is so far ahead."""
        manifest = deepcopy(self._world.pods[name])
        manifest["metadata"]["deletionTimestamp"] = self._in(clock + GRACE_S)
        manifest["metadata"]["deletionGracePeriodSeconds"] = GRACE_S
        self._world.add(manifest)

    def fail(self, name):
        self._world.add(self._world.pods[name] | {"status": {"phase": "Failed"}})

    def exit(self, name, recreate=True):
        """It is gone, and its controller replaces it."""
        self._world.exit(name, recreate)

    def delete(self, *pods):
        self._world.remove(*pods)

    def unreserve(self, name):
        self._world.remove(sharing.reservation(name, "", ""))

    def refuse_evictions(self):
        sim = self._world.sim
        for each in sim.state.open_commands():
            refusal = EvictionFailed(command=each.id, pod=each.pod, cause="a webhook says no")
            append(sim, EventBatch(time_ms=sim.now_ms, events=(refusal,)))

    def lose_watch(self, kind):
        self._world.sim.publish([WatchLost(kind=kind, cause="its webhook is down", isolated=True)])

    def resume_watch(self, kind):
        self._world.sim.publish([WatchResumed(kind=kind)])

    def tick(self, seconds):
        self._world.tick(float(seconds))

    # The scheduler.

    def cycle(self):
        """One decision. Its commands stay open."""
        self._world.cycle()

    def schedule(self):
        """Until there is nothing more to decide. Commands succeed, but victims do not exit."""
        self._world.sim.schedule()

    def settle(self, recreate=True):
        """As `schedule`, but terminating pods exit too."""
        self._world.settle(recreate)

    def decide(self):
        """The decision reaches the log only at `append`."""
        self._decision = decide(self._world.state)

    def append(self):
        refused = append(self._world.sim, self._decision).refused_groups
        self._shown.append(f"refused groups: {list(refused)}")

    # More lines for the next result.

    def message(self, name):
        """What the pod is told: why it waits, or why it is being evicted."""
        command = self._world.pod(name).eviction or self._world.told(name)
        self._shown.append(f"{name} is told: {command.message}")

    def status(self, name):
        """Of a Reservation or a NextJob."""
        state = self._world.state
        found = (reservation_statuses(state) | next_job_statuses(state))[name]
        nodes = "".join(f" {node}" for node in getattr(found, "nodes", ()))
        self._shown.append(f"{name} is {found.phase}{nodes and ' on'}{nodes}: {found.message}")

    def withdrawn(self, later=0):
        """The open commands that a binder would not carry out, `later` seconds after log time."""
        state = self._world.state
        withdrawals = Withdrawals(state, state.now_ms + 1000 * later)
        for _, pod in sorted(state.outstanding.items()):
            if cause := withdrawals.cause(pod, pod.eviction or pod.command):
                self._shown.append(f"{pod.name} is withdrawn: {cause}")

    def timer(self):
        wake_ms, now_ms = self._world.state.wake_ms, self._world.sim.now_ms
        self._shown.append(f"next timer: {wake_ms and f'in {(wake_ms - now_ms) / 1000:g} s'}")

    def _in(self, seconds):
        return timestamp(self._world.sim.now_ms + 1000 * seconds)

    def _result(self):
        shown, self._shown = self._shown, []
        return "".join(f"{line}\n" for line in [*describe(self._world), *shown])


def _expand(nodes):
    for each in filter(None, nodes.split(",")):
        node, _, times = each.partition("*")
        yield from [node] * int(times or 1)


def describe(world):
    """A line for each pod, or for each run of a job's pods that stand alike."""
    records = (decode_record(each.value) for each in world.sim.log if each.type == "Decision")
    causes = {
        step.uid: _cause(group, step)
        for decision in records
        for group in decision.groups
        for step in group.steps
        if step.step == "evict"
    }
    names = sorted({*world.pods, *+world.evictions}, key=_job_and_index)
    for (_, text), run in groupby(
        names, lambda n: (_job_and_index(n)[0], _standing(world, n, causes))
    ):
        first, *rest = run
        yield f"{first}..{_job_and_index(rest[-1])[1]}: {text}" if rest else f"{first}: {text}"
    for _, each in sorted(world.state.replacements.items()):
        yield f"replacement of {each.name}: {each.stage} on {each.node}"


def _cause(group, eviction):
    action = "/".join(filter(None, (group.action, eviction.rule)))
    return f"{action} for {eviction.reservation or group.job.split('/')[1]}"


def _job_and_index(name):
    match = re.fullmatch(r"(.*)-(\d+)", name)
    return (match[1], int(match[2])) if match else (name, -1)


def _standing(world, name, causes):
    times = world.evictions[name]
    past = f", evicted {'once' if times == 1 else f'{times} times'}" if times else ""
    if name not in world.pods:
        return f"gone{past}"
    pod = world.pod(name)
    if pod.evicted and pod.stage != "finished":
        return f"evicted ({causes[pod.uid]}){past}"
    if pod.node:
        until = f" until {', '.join(pod.yields_to)}" if pod.yields_to else ""
        return f"{pod.stage} on {pod.node}{until}{past}"
    if not pod.report:
        return f"{pod.stage}{past}"
    verdict = pod.report.verdict
    constraints = ", ".join(cause.constraint for cause in verdict.causes)
    return f"{pod.stage} ({verdict.reason}{constraints and f': {constraints}'}){past}"


def run(commands, line):
    words, *options = re.split(r"\s+(?=\w+=)", line)
    name, *arguments = words.split()
    pairs = (option.partition("=") for option in options)
    method = getattr(commands, name.replace("-", "_"))
    method(*arguments, **{key: yaml.safe_load(value) for key, _, value in pairs})


def with_results(text):
    """Blank lines part a story's blocks. Those with a `----` get their results after it."""
    commands, blocks = Commands(), []
    for block in text.strip().split("\n\n"):
        script, has_result, _ = f"{block}\n".partition(RESULT)
        for line in re.sub(r"\n +", " ", script).splitlines():
            if not line.startswith("#"):
                run(commands, line)
        blocks.append(script + (RESULT + commands._result() if has_result else ""))
    return "\n".join(blocks)


@pytest.mark.parametrize(
    "story", sorted(STORIES.rglob("*.txt")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_the_story_ends_as_written(story, monkeypatch):
    if os.environ.get("HEADRACE_TEST_REWRITE"):
        story.write_text(with_results(story.read_text()))
    written = story.read_text()

    assert RESULT in written
    assert with_results(written) == written
    as_if_large(monkeypatch)
    assert with_results(written) == written, "it ends otherwise in a large cluster"
