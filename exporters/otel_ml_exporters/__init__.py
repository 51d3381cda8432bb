"""Exporters that write spans and metrics to a run folder."""
