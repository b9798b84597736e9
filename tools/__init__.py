"""What builds, checks and serves the project during development."""
