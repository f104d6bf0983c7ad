"""The solvers, one to a file, with the plan that orders them and their error estimate."""
