"""Files, leases and cached stages on a disk or in an object store."""
