# One machine, each night.
cron: "0 3 * * *"
timezone: UTC
