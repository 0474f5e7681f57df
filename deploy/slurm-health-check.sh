#!/bin/sh
# In slurm.conf: HealthCheckProgram=/etc/trainprint/slurm-health-check.sh
# Drains this node if a verdict says so. It never resumes a node, and keeps the reason of one that is already drained.

# Slurm gives this program no PATH and no SLURM_CONF. Set them here if your Slurm is not in the usual places.
export PATH="${PATH:+$PATH:}/usr/local/bin:/usr/bin:/bin"

answer=$("$(dirname "$0")/health.sh" slurm)
if [ $? -eq 1 ]; then
    case $(sinfo --noheader --nodes "$SLURMD_NODENAME" --format %T) in
        drain* | down*) ;;
        *) scontrol update NodeName="$SLURMD_NODENAME" State=DRAIN Reason="trainprint: ${answer#drain: }" ;;
    esac
fi
exit 0
