"""A run's metrics: the file that holds them, and MLflow and the other trackers that get them."""
