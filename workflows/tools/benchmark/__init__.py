"""What `workflows.benchmark` needs: the request, FastVideo's file format, and the measurement."""
