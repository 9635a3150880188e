"""The commands that look into a built dataset: verify, inspect, trace, report and export."""
