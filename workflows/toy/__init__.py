"""The toy world of drifting dots: its clips, and the checker that knows their right answers."""
