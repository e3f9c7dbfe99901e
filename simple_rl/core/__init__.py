"""What every command needs: errors and exit codes, signals, progress, seeds, and the machine."""
