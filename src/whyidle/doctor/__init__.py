"""`whyidle doctor`: whether a machine is fit to start a job on."""
