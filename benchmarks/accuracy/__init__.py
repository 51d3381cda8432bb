"""How often diagnosis names a planted fault, and how often it speaks of a healthy run."""
