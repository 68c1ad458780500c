"""One fault a file, grouped by the job that meets it. Each file defines `PATCH`."""
