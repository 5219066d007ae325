"""The interfaces through which one runner and one predictor serve every task."""
