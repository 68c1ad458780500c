"""One subject a file, in a folder for the job that meets it. Each `Patch` at the top of a file is a record."""
