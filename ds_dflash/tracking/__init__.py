"""What the user is told: terminal messages, the progress display, and metrics for MLflow."""
