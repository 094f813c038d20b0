"""Timing, rivals and reports."""
