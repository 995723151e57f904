"""Sample paths, their aggregation over series and steps, and hierarchical reconciliation."""
