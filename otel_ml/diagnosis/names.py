"""The names under which a run holds the modes, scalars and phases that the rules read."""

TRAIN = "train"
LOSS, LEARNING_RATE, GRAD_NORM = "loss", "learning_rate", "grad_norm"
BATCH_SIZE, TOKENS = "batch_size", "tokens"
DATA, FORWARD, BACKWARD, OTHER = "data", "forward", "backward", "other"
WAIT, CHECKPOINT = "wait", "checkpoint"
