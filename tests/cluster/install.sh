#!/bin/sh
# Installs the programs that `make test-cluster` needs. For Debian, as root. On a machine with systemd, Debian also
# starts the services of Slurm, MUNGE and PostgreSQL. The tests start their own, and need none of those.
set -eu
cd "$(dirname "$0")/../.."

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends --no-upgrade \
    gcc iproute2 munge openssl postgresql slurm-client slurmctld slurmd systemd util-linux >/dev/null

from_conda_forge() {
    folder=$PWD/.tools/$1
    shift
    [ -d "$folder/bin" ] || micromamba create --yes --quiet --prefix "$folder" --channel conda-forge "$@"
}
from_conda_forge seaweedfs seaweedfs
from_conda_forge kubernetes kubernetes-server=1.34 kubernetes-client=1.34 etcd
# Debian's Open MPI would take the name mpirun from the MPICH that `make test` uses.
from_conda_forge openmpi openmpi
