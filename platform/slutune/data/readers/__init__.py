"""One reader per file format. A reader returns raw tables and assigns no column roles."""
