"""What the adapters of trainers that are built on PyTorch share."""
