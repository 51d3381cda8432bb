"""Say what is wrong with a run. A rule reads a stream of steps, so it runs both live and afterwards."""
