"""Runs cohorts and worker tasks on Ray Tune and Ray Train."""
