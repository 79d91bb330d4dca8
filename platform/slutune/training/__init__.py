"""The epoch loop that trains one cohort of any method, on one or more workers."""
