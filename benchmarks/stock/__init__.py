"""The baselines: efficient implementations of both methods that use only stock libraries."""
