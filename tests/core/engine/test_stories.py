"""Each file in stories/ is commands, and after each `----` where every pod then stands.

HEADRACE_TEST_REWRITE=1 writes the results into the files. Read the diff before you keep it.
"""

import os
import shlex
from pathlib import Path

import pytest
import yaml

from testbed import manifests, sharing
from tests.core.engine.world import World, pending, running, terminating

STORIES = sorted((Path(__file__).parent / "stories").glob("*.txt"))
RESULT = "----\n"


class Commands:
    """A command's words are these methods' arguments. `key=value` has a value in YAML."""

    def __init__(self):
        self._world = World()

    def node(self, name, **options):
        self._world.add(manifests.node(name, **options))

    def queue(self, name, **options):
        self._world.add(sharing.queue(name, **options))

    def pod(self, name, **options):
        self._world.add(manifests.pod(name, **options))

    def job(self, name, queue=None, on=(), leaving=(), waiting=0, minimum=1, priority=50, **pod):
        """It has a pod on each node of `on` and of `leaving`, and then the `waiting` ones."""
        pods = [
            *(running(node, **pod) for node in on),
            *(terminating(node, **pod) for node in leaving),
            pending(waiting, **pod),
        ]
        self._world.job(name, queue, *pods, minimum=minimum, priority=priority)

    def delete(self, *pods):
        self._world.remove(*pods)

    def tick(self, seconds):
        self._world.tick(float(seconds))

    def cycle(self):
        self._world.cycle()

    def schedule(self):
        """Until there is nothing more to decide. Victims do not exit."""
        self._world.sim.schedule()

    def result(self):
        return "".join(f"{name}: {self._standing(name)}\n" for name in sorted(self._world.pods))

    def _standing(self, name):
        pod = self._world.pod(name)
        if pod.evicted:
            move = self._world.state.replacements.get(pod.replacement_key)
            return f"moved to {move.node}" if move else "evicted"
        if pod.node:
            return f"{pod.stage} on {pod.node}"
        return f"{pod.stage}. {pod.report.command.message}" if pod.report else pod.stage


def run(commands, line):
    name, *words = shlex.split(line)
    options = (word.partition("=") for word in words if "=" in word)
    getattr(commands, name)(
        *(word for word in words if "=" not in word),
        **{key: yaml.safe_load(value) for key, _, value in options},
    )


def told_again(text):
    commands, blocks = Commands(), []
    for block in text.strip().split("\n\n"):
        script, has_result, _ = f"{block}\n".partition(RESULT)
        for line in script.splitlines():
            if not line.startswith("#"):
                run(commands, line)
        blocks.append(script + (RESULT + commands.result() if has_result else ""))
    return "\n".join(blocks)


@pytest.mark.parametrize("story", STORIES, ids=lambda path: path.stem)
def test_the_story_ends_as_written(story):
    written = story.read_text()
    assert RESULT in written

    if os.environ.get("HEADRACE_TEST_REWRITE"):
        story.write_text(told_again(written))

    assert told_again(written) == written
