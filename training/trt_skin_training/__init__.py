"""Networks, data sets, trainers and evaluation."""
