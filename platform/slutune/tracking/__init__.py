"""Writes a sweep's records to MLflow. The Optuna study remains the source of truth."""
