"""Effects of covariates and of the calendar: removed from the histories, and restored in the forecast."""
