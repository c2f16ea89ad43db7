"""The maths of training, free of I/O. Sigma is 1 at pure noise and 0 at data."""
