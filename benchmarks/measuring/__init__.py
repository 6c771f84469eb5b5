"""How a contender is measured: its speed, its peak memory and the error of its gradient."""
