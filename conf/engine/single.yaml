name: single
ranks: 1
