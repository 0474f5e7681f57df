# Data parallel, as a Slurm job. A backend file of your own starts with `defaults: [slurm]`, and says what differs.
name: slurm
ranks: null # one for each GPU, else for each node; 2 on one node without GPUs
partition: null
nodes: 1
gpus_per_node: null
minutes: 60
nodelist: null
sbatch: {} # more options, such as {account: ml, exclusive: true}
folder: null # where all nodes can write; the current folder
executor: slurm # local runs the tasks on this host, with no Slurm
