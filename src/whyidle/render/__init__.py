"""Shows a report. Nothing here works anything out."""
