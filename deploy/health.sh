#!/bin/sh
# Usage: health.sh slurm|nhc|npd
# Runs `trainprint health` for a scheduler, and exits 1 only if the answer is `drain`. trainprint cannot promise that
# itself: a broken installation exits 1 too, and one on a file server that is away never starts.

format=${1:-slurm}
here=$(dirname "$0")

# A mistake in either file ends only this subshell.
# shellcheck source=/dev/null
answer=$(
    set -a
    . "$here/environment"
    [ ! -r "$here/secrets" ] || . "$here/secrets"
    timeout --signal KILL 10 "$TRAINPRINT" health --format "$format"
)
status=$?

case "$status $answer" in
    "1 drain: "*) ;;
    "0 sound: "* | "0 review: "* | "0 unknown: "* | "2 unknown: "*) ;;
    *)
        answer="unknown: trainprint gave no answer, and exited $status"
        if [ "$format" = npd ]; then status=2; else status=0; fi
        ;;
esac
printf '%s\n' "$answer"
exit "$status"
