"""Users' data files, read into tables that workloads train on."""
