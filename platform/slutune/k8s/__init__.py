"""Renders the RayJob manifest of a spec from the template in `k8s/job`."""
