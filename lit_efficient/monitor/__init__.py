"""``EfficiencyMonitor``: where time, memory and money go, and what to change."""
