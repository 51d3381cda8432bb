"""PyTorch. Imported only once the program has imported torch."""
