"""Processing tables that are too large for memory, partition by partition, in one process or on Ray."""
