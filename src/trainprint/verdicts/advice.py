"""What each next action means, in words."""

from trainprint.core.verdict import Next
from trainprint.store.records import Check
from trainprint.verdicts.causes import name_some

ADVICE = {
    Next.NONE: "Nothing to do.",
    Next.RETRY: "Fix the cause and run it again. This is not a pass.",
    Next.REVIEW: "Someone should look at this. The evidence is not enough to drain a node.",
    Next.DRAIN: "Drain this node.",
}


def advice_on(check: Check) -> str:
    if check.drill and check.next is Next.DRAIN:
        return f"{ADVICE[check.next]} This is a drill, so the verdict does not stand against the node."
    if len(check.suspects) > 1:
        return f"{ADVICE[check.next]} Test each suspect on its own: {name_some(check.suspects)}."
    return ADVICE[check.next]
