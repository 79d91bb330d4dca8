"""The data, timers and output tables that the benchmarks share."""
