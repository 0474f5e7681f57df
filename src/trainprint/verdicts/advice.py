"""What each next action means, in words."""

from trainprint.core.verdict import Next

ADVICE = {
    Next.NONE: "Nothing to do.",
    Next.RETRY: "Fix the cause and run it again. This is not a pass.",
    Next.REVIEW: "Someone should look at this. The evidence is not enough to drain a node.",
    Next.DRAIN: "Drain this node.",
}
