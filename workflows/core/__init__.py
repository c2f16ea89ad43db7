"""What every layer needs: the keys, the errors, the run's folder and its records. It imports no torch."""
