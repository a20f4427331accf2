"""A shadow's report, for people."""

from headrace.cli.terminal import print_table, say
from headrace.clock import timestamp
from headrace.history.shadow import Difference, ShadowReport

_MEANINGS = {
    "placed": "Pods that it placed",
    "agreed": "  Headrace agrees",
    "other_node": "  Headrace would have chosen another node",
    "left_pending": "  Headrace would have left pending",
    "would_place": "Pending pods that Headrace would have placed",
    "would_evict": "Pods that Headrace would have evicted",
    "would_partition": "Nodes that Headrace would have partitioned",
    "unjudged": "Pods placed while the watch was down",
}


def print_shadow(found: ShadowReport) -> None:
    headings = ("Time", "Difference", "Subject", "Their node", "Our node", "Why")
    print_table("Differences", headings, map(_cells, found.differences))
    if found.left_out:
        say(f"{found.left_out} earlier differences are left out; --latest shows more.")
        say()
    reasons = ((reason, str(pods)) for reason, pods in found.pending_reasons.items())
    print_table("Why Headrace would have left pods pending", ("Reason", "Pods"), reasons)
    counts = ((_MEANINGS[name], str(count)) for name, count in found.counts.items())
    print_table(f"Beside {', '.join(found.schedulers)}", ("What", "Count"), counts)


def _cells(each: Difference) -> tuple[str, ...]:
    kind, nodes = each.kind.replace("_", " "), (each.their_node or "", each.our_node or "")
    return timestamp(each.time_ms), kind, each.subject, *nodes, each.message
