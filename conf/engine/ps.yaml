# Parameter servers and workers.
name: ps
ranks: null # workers + servers
workers: 2
servers: 1
strategy: sync # async, half_async, geo
sync_every: null # steps between exchanges: 2 for half_async, 4 for geo
