"""The pipeline notebooks, installed as `analysis_lib.pipelines`."""
