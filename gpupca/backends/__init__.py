"""What the array API cannot say, or says slowly: one file a library."""
