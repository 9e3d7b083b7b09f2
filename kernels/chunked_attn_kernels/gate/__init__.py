"""The gate: its running sums before a pass, and its gradient after one."""
