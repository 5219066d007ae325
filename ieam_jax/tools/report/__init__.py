"""Pages and figures: a run's report, the gallery of predictions and the attention figure."""
