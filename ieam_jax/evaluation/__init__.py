"""Statistics on features, for both tasks: folds, estimates, calibration and transduction."""
