"""HTML about runs and studies. Names from users are escaped, and never reach a chart."""
