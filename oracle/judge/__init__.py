"""From numbers to a verdict, with a golden or without one."""
