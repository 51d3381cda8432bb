"""The run folder: its format, writer and reader. Nothing is imported here, so a writer loads no reader."""
