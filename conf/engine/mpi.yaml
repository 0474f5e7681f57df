# Data parallel, started by Open MPI's or MPICH's mpirun.
name: mpi
ranks: null # 2; in an allocation, its tasks
hostfile: null
folder: null # with a host file, where all hosts can write; the current folder
