"""One file a route, and the function that chooses between them."""
