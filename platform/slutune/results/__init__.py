"""A sweep's typed records and the files that store them."""
