"""Renders `report.html` from a sweep's records."""
