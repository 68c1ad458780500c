"""A scenario for each patch, under its group and name, and the models and jobs that they share."""
