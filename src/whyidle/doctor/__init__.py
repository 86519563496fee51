"""Inspects this machine for `whyidle doctor`, and says whether it is fit to start a job on."""
