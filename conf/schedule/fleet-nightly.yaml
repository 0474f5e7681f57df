# Every node that has a worker, each night.
cron: "0 3 * * *"
timezone: UTC
fleet: true
