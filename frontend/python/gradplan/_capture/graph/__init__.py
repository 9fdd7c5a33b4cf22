"""A pure graph of operators, and its form as a trace."""
