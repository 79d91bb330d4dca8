"""One reader per assistant platform. `registry.ExportReader` is their interface."""
