"""Shows a report as text, JSON, HTML or metrics. Nothing here analyses a job."""
