"""DeepPavlov."""
