"""The routes of a fit, one to a file, with the choice between them and their error estimate."""
