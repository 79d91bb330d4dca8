"""The training methods, and their interface in `base.py`."""
