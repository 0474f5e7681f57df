# One machine, each hour.
interval: 1h
