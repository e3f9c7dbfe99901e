"""The running process: its errors and exit codes, signals, progress and seeds."""
