#!/bin/sh
# In slurm.conf: Epilog=/etc/trainprint/slurm-epilog.sh
# Probes the devices that a job has just left, and drains the node if a verdict says so. It always exits 0, since Slurm
# drains a node for any other status.

# The node takes no new job during a probe, so the same devices are probed only this often.
minutes_between_probes=360
seconds_for_a_probe=900

export PATH="${PATH:+$PATH:}/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
here=$(cd "$(dirname "$0")" && pwd)

# Slurm names the job's own GPUs. A job that had none must not lead to a probe of other jobs' GPUs.
gpus=${CUDA_VISIBLE_DEVICES:-$ROCR_VISIBLE_DEVICES}
if [ -n "$gpus" ]; then device=all; else device=cpu; fi
stamp=/run/trainprint/probed-$(printf %s "$SLURMD_NODENAME $gpus" | cksum | cut -d ' ' -f 1)

if [ -z "$(find "$stamp" -mmin "-$minutes_between_probes" 2>/dev/null)" ]; then
    mkdir -p /run/trainprint && touch "$stamp"
    # shellcheck source=/dev/null
    (
        set -a
        . "$here/environment"
        [ ! -r "$here/secrets" ] || . "$here/secrets"
        cd /tmp || exit
        timeout --kill-after 30 "$seconds_for_a_probe" \
            runuser --user "$TRAINPRINT_USER" -- "$TRAINPRINT" probe "device=$device"
    ) >/run/trainprint/probe.log 2>&1
fi
"$here/slurm-health-check.sh"
exit 0
