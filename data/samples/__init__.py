"""The shipped samples, installed as `analysis_lib.samples`."""
