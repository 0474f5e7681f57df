# Data parallel, started by torchrun.
name: ddp
ranks: null # 2; in an allocation, its tasks; on several hosts, one each
# For several hosts: each runs the same command, with its own node_rank.
nodes: 1
node_rank: 0
rendezvous: null # HOST:PORT, on the host whose node_rank is 0
