"""The words that every form of a verdict shares."""

from trainprint.store.records import Check

ADVICE = {
    "none": "Nothing to do.",
    "retry": "Mend the cause, and run it again. This is not a pass.",
    "review": "Somebody should look at this. It does not point to the hardware.",
    "drain": "Drain this node.",
}


def headline(check: Check) -> str:
    return f"{check.verdict} ({check.recurrence})" if check.recurrence else check.verdict
