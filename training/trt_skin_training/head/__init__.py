"""The classifier's head: from features to a calibrated KELM and its thresholds."""
