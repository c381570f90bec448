"""The public functions and Plan: the only place that joins the steps."""
