"""What is kept on disk: run directories and snapshots. No pickle."""
