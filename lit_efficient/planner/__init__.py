"""Chooses among the techniques by timing real steps, estimates a run's memory, and writes the plan as YAML."""
