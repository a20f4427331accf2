"""Every command's help. A command is loaded only when it is asked for, so listing them is quick."""

import re
from collections.abc import Callable
from functools import cache
from keyword import iskeyword
from pkgutil import resolve_name
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

# Each one's module in `commands/`, where a function has its name, and its summary.
COMMANDS = {
    "demo": ("demo", "Schedule a simulated cluster, and leave its log to explore."),
    "plan": ("plan", "Show what one cycle would do with manifests or kubectl dumps."),
    "run": ("scheduler", "Schedule a live cluster, until SIGTERM or Ctrl-C."),
    "doctor": ("scheduler", "Check the log, the cluster and the permissions, and change nothing."),
    "ui": ("ui", "Serve a read-only dashboard of a live or recorded log."),
    "state": ("query", "Show nodes, pods, jobs and queue shares at a point in the log."),
    "queues": ("query", "Show the tree of queues with their shares."),
    "jobs": ("reports", "List the jobs that wait, in serving order, that run, and that ended."),
    "usage": ("reports", "Add up GPU-hours by queue, namespace, model or label."),
    "explain": ("query", "Say why a pod or a gang was placed, was evicted or is pending."),
    "events": ("query", "Print one JSON line for each event, claim and decision."),
    "replay": ("verify", "Make every recorded decision again, and compare the results."),
    "audit": ("verify", "Check a log, or list its decisions or GPU-hours."),
    "forecasts": ("verify", "Say how right the forecasts of starts have been."),
    "what-if": ("what_if", "Rerun a history under other queues, nodes or policy."),
    "shadow": ("verify", "Show where `run --shadow` would have decided otherwise."),
    "simulate": ("simulate", "Run a trace through the real scheduler core."),
    "export": ("archive", "Print the log's records as JSON Lines, for `import`."),
    "import": ("archive", "Start or continue a log with an export's records."),
    "trim": ("archive", "Archive a log's old records, and then delete them from it."),
    "completion": (
        "completion",
        "Print the script that completes commands and options in a shell.",
    ),
    "webhook": ("scheduler", "Give new pods what fractions and HAMi need."),
    "serve-reports": ("scheduler", "Answer `kubectl headrace`, as an extension of the API server."),
}

_KAFKA = "--log kafka://localhost:9092"
_DEMO = "--log headrace-demo.db"
# What it does, and the line to type. Each is in the help of the last command that it calls.
EXAMPLES = {
    "Play it, and leave headrace-demo.db": "headrace demo",
    "Play it, and open the dashboard": "headrace demo --ui",
    "Play it under another policy": "headrace demo --policy spread --log spread.db",
    "Plan the manifests in a file": "headrace plan examples/cluster.yaml",
    "Plan a live cluster's pending pods, and change nothing": (
        "kubectl get nodes,pods -A -o json | headrace plan - --scheduler-name default-scheduler"
    ),
    "Schedule kubectl's current cluster, with no broker": "headrace run --log cluster.db",
    "Run two of the roles, on Kafka": f"headrace run {_KAFKA} --role informer,binder",
    "Only watch the default scheduler": "headrace run --shadow --log shadow.db",
    "Before the first run": f"headrace doctor {_KAFKA}",
    "One role's account": f"headrace doctor {_KAFKA} --role binder --context binder",
    "Look at the demo": f"headrace ui {_DEMO}",
    "Follow a live cluster": f"headrace ui {_KAFKA} --port 8080",
    "The cluster as it is": f"headrace state {_DEMO}",
    "As it was at a time": f"headrace state {_KAFKA} --at 2026-01-15T10:00:00Z",
    "What changed between two offsets": f"headrace state {_DEMO} --since 5 --at 12",
    "Each team's quota, share and use": f"headrace queues {_DEMO}",
    "Try quotas, with no cluster": "headrace queues --simulate examples/fair-share.json",
    "What waits and what runs": f"headrace jobs {_DEMO}",
    "A queue's history, for a spreadsheet": f"headrace jobs {_DEMO} --all --queue vision --csv",
    "Each team's GPU-hours": f"headrace usage {_DEMO}",
    "The last week's, by model": f"headrace usage {_DEMO} --by queue,model --since 7d",
    "Why a pod waits, and what would help": f"headrace explain vision/sweep-7 {_DEMO}",
    "The same, for a script": f"headrace explain vision/sweep-7 {_DEMO} --json",
    "Everything from an offset on": f"headrace events {_DEMO} --from 10",
    "Wait for new records": f"headrace events {_KAFKA} --follow",
    "The whole log": f"headrace replay {_DEMO}",
    "A stretch of it": f"headrace replay {_DEMO} --from 5 --to 12 --json",
    "Check the chain and the invariants": f"headrace audit {_DEMO}",
    "List the evictions": f"headrace audit {_DEMO} --list decisions --action evict",
    "GPU-hours for a spreadsheet": f"headrace audit {_DEMO} --list gpu-hours --csv",
    "Judge those that the log holds": f"headrace forecasts {_KAFKA}",
    "Compute them again, at every fifth job that waits": f"headrace forecasts {_DEMO} --every 5",
    "Another policy, and all else as recorded": f"headrace what-if {_DEMO} --policy spread",
    "Other quotas": f"headrace what-if {_KAFKA} --apply quotas.yaml",
    "Fewer nodes": f"headrace what-if {_DEMO} --remove 'node/t4-*'",
    "How many more nodes halve a queue's p95 wait": (
        f"headrace what-if {_DEMO} --more-like a100-3 --in-queue vision"
    ),
    "The last ten differences": "headrace shadow --log shadow.db --latest 10",
    "Pods come and go as recorded": "headrace simulate --nodes nodes.csv --pods pods.csv",
    "See how tightly a policy packs": (
        "headrace simulate --nodes nodes.csv --pods pods.csv --fill --policy value"
    ),
    "Keep a copy": f"headrace export {_DEMO} > demo.jsonl",
    "From a file": "headrace import demo.jsonl --log copy.db",
    "From a broker": f"headrace export {_KAFKA} | headrace import - --log cluster.db",
    "Keep thirty days": f"headrace trim {_KAFKA} --archive archive --keep 30d",
    "In ~/.bashrc": "source <(headrace completion bash)",
    "In ~/.zshrc, after compinit": "source <(headrace completion zsh)",
    "In ~/.config/fish/config.fish": "headrace completion fish | source",
    "Serve on 127.0.0.1:8443": "headrace webhook --tls-cert tls.crt --tls-key tls.key",
    "Serve on 127.0.0.1:8444": (
        f"headrace serve-reports {_KAFKA} --tls-cert tls.crt --tls-key tls.key"
    ),
}


class Commands(TyperGroup):
    def __init__(self, **details: Any) -> None:
        # These stand in wherever commands are only listed: in help, hints and completion.
        details["commands"] = [TyperCommand(n, short_help=s) for n, (_, s) in COMMANDS.items()]
        super().__init__(**details)

    def get_params(self, ctx: Any) -> Any:
        params = super().get_params(ctx)
        for each in params:
            # Typer's own two options still work, but help shows only our `completion` command.
            each.hidden = each.name in ("install_completion", "show_completion")  # type: ignore[attr-defined]
        return params

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, self.load(name) if name else None, rest

    @staticmethod
    @cache
    def load(name: str) -> Any:
        from headrace.cli.options import implicit_options

        module, summary = COMMANDS[name]
        function = name.replace("-", "_") + ("_" if iskeyword(name) else "")
        code = resolve_name(f"headrace.cli.commands.{module}:{function}")
        # A paragraph that starts with \b is not wrapped.
        examples = (f"  # {about}\n  {line}" for about, line in examples_of(name).items())
        epilog = "\b\nExamples:\n" + "\n\n\b\n".join(examples)
        command = _command(code, name=name, help=summary, epilog=epilog)
        config, kafka_config = _command(implicit_options).params
        config.expose_value = kafka_config.expose_value = False
        flags = [each.opts[0] for each in command.params]
        if "--log" in flags:
            command.params.insert(flags.index("--log") + 1, kafka_config)
        if any(flag.startswith("--") for flag in flags):
            command.params.append(config)
        return command


def examples_of(name: str) -> dict[str, str]:
    calls = re.compile(r"headrace ([a-z-]+)")
    return {about: line for about, line in EXAMPLES.items() if calls.findall(line)[-1] == name}


def _command(code: Callable[..., None], **details: Any) -> Any:
    alone = typer.Typer(add_completion=False, rich_markup_mode=None)
    alone.command(**details)(code)
    return typer.main.get_command(alone)
