# single for one rank, ddp for more.
name: auto
ranks: 1
