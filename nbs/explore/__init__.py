"""The explorer notebooks, installed as `analysis_lib.explore`."""
