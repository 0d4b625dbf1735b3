"""The router and the dropless routed experts."""
