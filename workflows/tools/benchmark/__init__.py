"""What `workflows.benchmark` needs: the benchmark, FastVideo's file format, and the measurement."""
