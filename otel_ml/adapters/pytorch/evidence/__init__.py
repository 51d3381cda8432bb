"""What diagnosis needs to know of a PyTorch run, beyond times and summaries."""
