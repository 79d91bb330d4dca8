"""Orders the steps of a sweep or an ablation."""
