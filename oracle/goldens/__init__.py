"""Recording a golden, and fitting its limits."""
